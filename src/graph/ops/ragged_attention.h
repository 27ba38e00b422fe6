// Attention within each of several sequences that lie end to end, with no padding.
#pragma once

#include "graph/ops/attention.h"

namespace flambeau {

/// (query [T, H, D], key [T, G, D], value [T, G, E], spans [T, 2], [bias [H, distances]]) to
/// [T, H, E]. A token's span holds the first token of its sequence, and the token after its last.
///
/// The bias is added to the scaled scores. Its middle entry is for a token's own key, and those
/// after it are for the later keys. Its two ends also serve all greater distances.
struct RaggedAttention {
  enum Operand : uint8_t { kQuery, kKey, kValue, kSpans, kBias };

  double scale = 1;
  bool causal = false;

  static constexpr std::string_view name = "ragged_attention";
  static auto fields() {
    return std::tuple{Field{"scale", &RaggedAttention::scale},
                      Field{"causal", &RaggedAttention::causal}};
  }
  bool operator==(const RaggedAttention&) const = default;

  static TensorType infer(Operands& in);
  Tensor define(const Tensors& in) const;
  static Access access(int64_t operand) { return operand < kSpans ? Access::Hot : Access::Stored; }
  /// An estimate, for sequences of a usual length.
  static Cost cost(const Tensors& in);

  /// The first token of a token's sequence, and that sequence's length. The sequence is in bounds
  /// and holds the token, whatever the spans say.
  static std::pair<Expr, Expr> sequence_of(const Tensors& in, const Expr& token);
  /// What one sequence undergoes, and its operands for that.
  Attention dense() const { return {scale, causal}; }
  static Tensors dense_operands(const Tensors& in, const Expr& first, const Expr& length);
};

void write_tiled(const RaggedAttention& op, const Tiling& tiling);

}  // namespace flambeau
