// Scaled dot-product attention.
#pragma once

#include <cmath>

#include "graph/ops/rules.h"

namespace flambeau {

/// What a softmax subtracts from its scores. If all are masked, subtracting their maximum, -inf,
/// would give NaN.
inline Expr softmax_shift(const Expr& maximum) {
  return select(eq(maximum, -INFINITY), 0, maximum);
}

/// (query [B, Q, H, D], key [B, K, G, D], value [B, K, G, E], [mask [B, H, Q, K]]) to [B, Q, H, E].
/// G is the number of KV heads: as in GQA, consecutive query heads share one. The mask has the
/// result's type, and is added to the scaled scores. A query whose keys are all masked gives zeros.
struct Attention {
  enum Operand : uint8_t { kQuery, kKey, kValue, kMask };

  Expr scale;
  bool causal = false;
  /// A custom score, unless it is a constant. It is a formula over the query-key product a0[] and
  /// the elements a3[], a4[], ... of extra operands, which have the mask's shape. With a custom
  /// score, a query whose keys are all masked gives NaN.
  Expr formula = 0;

  static constexpr std::string_view name = "attention";
  static auto fields() {
    return std::tuple{Field{"scale", &Attention::scale}, Field{"causal", &Attention::causal},
                      Field{"formula", &Attention::formula}};
  }
  bool operator==(const Attention&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  static bool writes_blocks(const Shape& result, int64_t depth, int64_t block);
  OperandAxes operand_axes(int64_t axis, int64_t /*rank*/) const {
    return axis != 1 || causal || has_formula() ? OperandAxes()
                                                : OperandAxes{{kQuery, 1}, {kMask, 2}};
  }
  static Access access(int64_t operand) { return operand < kMask ? Access::Hot : Access::Repeated; }

  static Expr placeholder(int64_t position, DType dtype) {
    return load(operand(position, dtype), {});
  }
  bool has_formula() const { return formula.kind() != Kind::Const; }
  /// What the weighted values are divided by, if the weights add up to `total`.
  Expr divisor(const Expr& total) const {
    return has_formula() ? total : select(eq(total, 0), 1, total);
  }
  static Expr key_head(const Tensors& in, const Expr& head);
  /// The score at [batch, head, query, key], from the product of that query and key.
  Expr score(const Tensors& in, const Index& at, const Expr& product) const;
  /// Whether that score is masked: -inf for any product below kLargestProduct. False means only
  /// that this could not be shown.
  Expr hides(const Tensors& in, const Index& at) const;
  static constexpr double kLargestProduct = 0x1p96;
  /// [batch, head, query, key]
  Tensor all_scores(const Tensors& in) const;
};

void write_tiled(const Attention& op, const Tiling& tiling);

}  // namespace flambeau
