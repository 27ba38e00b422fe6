// Attention over the paged cache.
#pragma once

#include "graph/ops/rules.h"

namespace flambeau {

/// (query [tokens, H, D], pool, block table, tokens, query tiles, [query scales [tokens, H]],
/// [bias [H, distances] or [tokens, H or 1, distances]], [sinks [H]]) to float32 [tokens, H, D].
/// The pool and the tables come from the cache, as abi/kv_cache_layout.h describes. With an int8
/// pool, the queries are int16 with scales, and rotated as the keys are.
///
/// A token sees the keys up to and including its own position. With a sliding window, it sees only
/// the last `window` of those. The table of tokens may then have a third column: each token's
/// position in its sequence, which also counts the pages that have left the window. A fourth column
/// lets each token also see so many later ones of the same step, as within an image. The last key
/// that a token sees is never before that of an earlier token.
struct PagedAttention {
  enum Operand : uint8_t { kQuery, kPool, kBlockTable, kTokens, kQueryTiles, kQueryScales };

  double scale = 1;
  int64_t window = 0;
  double softcap = 0;  ///< If not zero, tanh keeps the scores within this of zero.
  /// Whether positions count up within a query tile. In cross-attention they are all the same.
  bool causal = true;
  /// Adds a relative position bias to each score, indexed by how far back the key is. The last
  /// entry also serves all greater distances.
  bool has_bias = false;
  /// A sink is one more score in the softmax, whose value is zero.
  bool has_sinks = false;
  /// Cuts the sequence into chunks of `window` tokens, and lets a token see only its own chunk.
  bool chunked = false;

  static constexpr std::string_view name = "paged_attention";
  static auto fields() {
    return std::tuple{Field{"scale", &PagedAttention::scale},
                      Field{"window", &PagedAttention::window},
                      Field{"softcap", &PagedAttention::softcap},
                      Field{"causal", &PagedAttention::causal},
                      Field{"has_bias", &PagedAttention::has_bias},
                      Field{"has_sinks", &PagedAttention::has_sinks},
                      Field{"chunked", &PagedAttention::chunked}};
  }
  bool operator==(const PagedAttention&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  static Access access(int64_t operand) {
    return operand == kQuery ? Access::Once : Access::Stored;
  }
  /// An estimate, for which every sequence is as long as the longest.
  Cost cost(const Tensors& in) const;

  /// The score of a key that is `distance` positions before the query.
  Expr score(const Tensors& in, const Expr& token, const Expr& head, const Expr& distance,
             const Expr& product) const;
  /// What the weighted values are divided by, if weights relative to `maximum` add up to `total`.
  Expr divisor(const Tensors& in, const Expr& head, const Expr& maximum, const Expr& total) const;
  /// The position of token `step` of a query tile, given the position of the tile's first token.
  Expr position_in_tile(const Expr& first, const Expr& step) const {
    return causal ? first + step : first;
  }
  /// See PagedOperands::dropped.
  Expr first_key(const Expr& position, const Expr& dropped) const;
};

void write_tiled(const PagedAttention& op, const Tiling& tiling);

/// Reads the operands of a PagedAttention. Every index that it returns is in bounds, whatever the
/// tables hold.
class PagedOperands {
  using enum PagedAttention::Operand;

 public:
  explicit PagedOperands(const Tensors& in) : in_(in) {}

  bool is_quantised() const { return in_[kPool].dtype() == DType::I8; }
  /// As floats, if it is quantised.
  Tensor query() const;
  const Expr& head_dim() const { return in_[kQuery].size(2); }
  const Expr& kv_heads() const { return in_[kPool].size(2); }
  /// How many query heads share each KV head (GQA).
  Expr group() const { return in_[kQuery].size(1) / kv_heads(); }
  const Expr& most_pages() const { return in_[kBlockTable].size(1); }
  const Expr& query_tiles() const { return in_[kQueryTiles].size(0); }

  Expr first_token(const Expr& tile) const;
  Expr token_count(const Expr& tile) const;
  Expr position(const Expr& token) const;
  Expr sequence(const Expr& token) const;
  /// How many tokens of its sequence have left the window, and are not counted by `position`.
  Expr dropped(const Expr& token) const;
  /// How many keys after its own the token sees.
  Expr ahead(const Expr& token) const;
  /// The index in the pool of page `number` of a sequence.
  Expr page(const Expr& sequence, const Expr& number) const;
  /// An element of the pool. `place` is the token's offset within its page. In an int8 pool, the
  /// bytes of the token's scale follow its last dimension.
  enum Side : uint8_t { kKey, kValue };
  Expr stored(Side side, const Expr& page, const Expr& head, const Expr& place,
              const Expr& d) const;
  /// The same as floats, if they are quantised.
  Expr key(const Expr& page, const Expr& head, const Expr& place, const Expr& d) const;
  Expr value(const Expr& page, const Expr& head, const Expr& place, const Expr& d) const;
  /// The dot product of one head of a new token's query with the key at `position` in its sequence.
  Expr product(const Expr& token, const Expr& head, const Expr& position) const;
  Expr value_for(const Expr& token, const Expr& head, const Expr& position, const Expr& d) const;

 private:
  Expr number(Side side, const Expr& page, const Expr& head, const Expr& place,
              const Expr& d) const;

  const Tensors& in_;
};

}  // namespace flambeau
