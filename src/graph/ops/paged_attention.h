// Attention over the paged cache.
#pragma once

#include "graph/ops/rules.h"

namespace flambeau {

/// (query [tokens, H, D], pool, block table, tokens, query tiles, [bias [H, distances]], [sinks
/// [H]]) to float32 [tokens, H, D]. The pool and the tables come from the cache, as
/// abi/kv_cache_layout.h describes. A token sees the keys up to its position, that one included;
/// with a window, only so many of them.
struct PagedAttention {
  enum Operand : uint8_t { kQuery, kPool, kBlockTable, kTokens, kQueryTiles, kBias };

  double scale = 1;
  int64_t window = 0;
  double softcap = 0;  ///< If not zero, tanh keeps the scores within this of zero.
  /// Whether the positions in a run count up. In cross-attention they are all the same.
  bool causal = true;
  /// A bias is added to each score, by how far back its key lies. Its last entry serves all beyond.
  bool has_bias = false;
  /// A sink is one more score in the softmax, whose value is zero.
  bool has_sinks = false;

  static constexpr std::string_view name = "paged_attention";
  static auto fields() {
    return std::tuple{Field{"scale", &PagedAttention::scale},
                      Field{"window", &PagedAttention::window},
                      Field{"softcap", &PagedAttention::softcap},
                      Field{"causal", &PagedAttention::causal},
                      Field{"has_bias", &PagedAttention::has_bias},
                      Field{"has_sinks", &PagedAttention::has_sinks}};
  }
  bool operator==(const PagedAttention&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  static Access access(int64_t operand) {
    return operand == kQuery ? Access::Once : Access::Stored;
  }
  /// Its work depends on what the cache holds, and is left out.
  static Cost cost(const Tensors& in) { return {0, with(cost_of(0, in).reads, kPool, 0)}; }

  /// For a key that lies `distance` before the token's position.
  Expr score(const Tensors& in, const Expr& head, const Expr& distance, const Expr& product) const;
  /// What the weighted values are divided by, if weights relative to `maximum` add up to `total`.
  Expr divisor(const Tensors& in, const Expr& head, const Expr& maximum, const Expr& total) const;
  /// The position of a run's token `step`, from that of its first.
  Expr position_in_run(const Expr& first, const Expr& step) const {
    return causal ? first + step : first;
  }
  Expr first_key(const Expr& position) const;
};

void write_tiled(const PagedAttention& op, const Tiling& tiling);

/// The operands of a PagedAttention by what they mean. Whatever the tables hold, every position
/// that it gives is within bounds.
class PagedOperands {
  using enum PagedAttention::Operand;

 public:
  explicit PagedOperands(const Tensors& in) : in_(in) {}

  const Tensor& query() const { return in_[kQuery]; }
  const Expr& head_dim() const { return query().size(2); }
  const Expr& key_heads() const { return in_[kPool].size(2); }
  /// The query heads that share each key.
  Expr group() const { return query().size(1) / key_heads(); }
  const Expr& most_pages() const { return in_[kBlockTable].size(1); }
  const Expr& query_tiles() const { return in_[kQueryTiles].size(0); }

  Expr first_token(const Expr& run) const;
  Expr token_count(const Expr& run) const;
  Expr position(const Expr& token) const;
  Expr sequence(const Expr& token) const;
  /// Where in the pool a sequence's page of that number lies.
  Expr page(const Expr& sequence, const Expr& number) const;
  /// `place` is the token's within its page.
  Expr key(const Expr& page, const Expr& head, const Expr& place, const Expr& d) const;
  Expr value(const Expr& page, const Expr& head, const Expr& place, const Expr& d) const;
  /// For a new token, one head of its query, and the position of a key in its sequence.
  Expr product(const Expr& token, const Expr& head, const Expr& position) const;
  Expr value_for(const Expr& token, const Expr& head, const Expr& position, const Expr& d) const;

 private:
  const Tensors& in_;
};

}  // namespace flambeau
