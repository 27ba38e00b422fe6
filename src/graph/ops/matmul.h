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

/// The product of a mixture of experts: (rows [M, K], matrices [groups, K, N], int64 ends
/// [groups]). The rows from one end up to the next are multiplied by their group's matrix. The ends
/// must not decrease, and the last group takes all remaining rows.
struct GroupedMatmul {
  enum Operand : uint8_t { kLeft, kRight, kEnds };

  static constexpr std::string_view name = "grouped_matmul";
  static auto fields() { return std::tuple{}; }
  bool operator==(const GroupedMatmul&) const = default;

  static TensorType infer(Operands& in);
  static Tensor define(const Tensors& in);

  /// Given every group's product with all the rows, [groups, M, N], takes each row from its group.
  static Tensor pick_groups(const Tensor& products, const Tensor& ends);
  /// The rows of one group, clamped to the matrix whatever `ends` holds.
  static Range rows_of(const Tensor& ends, const Expr& group, const Expr& rows);
};

void require_matrices(const TensorType& x);
/// The dtype that a right operand must have: its own if it is half and the left is float32, and
/// otherwise the left's.
DType factor_beside(DType left, DType right);

/// A shape or an index, with its last two axes swapped if `transposed`.
Exprs oriented(Exprs axes, bool transposed);

}  // namespace flambeau
