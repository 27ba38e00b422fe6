// Factorisations into triangles, and the triangular solve. Each matrix operand or result is float32
// or float64 [batch, parts, rows, columns], where `parts` is 2 for complex numbers and otherwise 1.
#pragma once

#include "graph/ops/rules.h"
#include "loops/writer.h"

namespace flambeau {

/// Gaussian elimination with partial pivoting. Its results are: one matrix with L below the
/// diagonal and U on and above it; the row permutation, as int64 [batch, n], giving the operand's
/// row for each row of the result; and the permutation's sign, as [batch]. A singular matrix leaves
/// a zero on the diagonal.
struct Lu {
  static constexpr std::string_view name = "lu";
  static auto fields() { return std::tuple{}; }
  bool operator==(const Lu&) const = default;

  static Types infer(Operands& in);
  static void write(Writer& w, const Tensors& in, const Arrays& out);
};

/// The lower triangular L for which the operand is L L^H. Only the lower triangle is read. If the
/// operand is not positive definite, some diagonal element of L is not positive.
struct Cholesky {
  static constexpr std::string_view name = "cholesky";
  static auto fields() { return std::tuple{}; }
  bool operator==(const Cholesky&) const = default;

  static TensorType infer(Operands& in);
  static void write(Writer& w, const Tensors& in, const Array& out);
};

/// (L, B) to the X for which L X = B. Only the lower triangle of L is read.
struct TriangularSolve {
  bool unit = false;  ///< Whether to assume ones on the diagonal.

  static constexpr std::string_view name = "triangular_solve";
  static auto fields() { return std::tuple{Field{"unit", &TriangularSolve::unit}}; }
  bool operator==(const TriangularSolve&) const = default;

  static TensorType infer(Operands& in);
  static Access access(int64_t operand) { return operand == 0 ? Access::Repeated : Access::Once; }
  void write(Writer& w, const Tensors& in, const Array& out) const;
};

}  // namespace flambeau
