// Matrix multiplication. Half operands give a float32 result, so that a bias can be added before
// the one rounding.
#pragma once

#include "graph/ops/rules.h"

namespace flambeau {

/// [batch..., M, K] by [batch..., K, N], or by [batch..., N, K] if transposed.
struct Matmul {
  enum Operand : uint8_t { kLeft, kRight };

  bool transposed = false;

  static constexpr std::string_view name = "matmul";
  static auto fields() { return std::tuple{Field{"transposed", &Matmul::transposed}}; }
  bool operator==(const Matmul&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  static OperandAxes operand_axes(int64_t axis, int64_t rank);
};

void require_matrices(const TensorType& x);

/// A shape or an index, with its last two axes swapped if `transposed`.
Exprs oriented(Exprs axes, bool transposed);

}  // namespace flambeau
