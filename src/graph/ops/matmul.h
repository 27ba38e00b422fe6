// Matrix multiplication. Half operands give a float32 result, so that a bias can be added before
// the one rounding. The right operand may be half where the left is float32.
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

/// The product of a mixture of experts: [M, K] by [groups, K, N], and then the int64 ends [groups].
/// The rows from one end up to the next are multiplied by their group's matrix. The ends must not
/// fall, and the last group takes all rows that are left.
struct GroupedMatmul {
  enum Operand : uint8_t { kLeft, kRight, kEnds };

  static constexpr std::string_view name = "grouped_matmul";
  static auto fields() { return std::tuple{}; }
  bool operator==(const GroupedMatmul&) const = default;

  static TensorType infer(Operands& in);
  static Tensor define(const Tensors& in);

  /// From each group's product with all the rows, [groups, M, N], each row's own.
  static Tensor pick_groups(const Tensor& products, const Tensor& ends);
  /// Whatever the ends hold, they lie inside the matrix.
  static Range rows_of(const Tensor& ends, const Expr& group, const Expr& rows);
};

void require_matrices(const TensorType& x);
/// The dtype that a right operand must have: its own, if that is half beside float32, and otherwise
/// the left's.
DType factor_beside(DType left, DType right);

/// A shape or an index, with its last two axes swapped if `transposed`.
Exprs oriented(Exprs axes, bool transposed);

}  // namespace flambeau
