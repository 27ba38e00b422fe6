// Factorisations of matrices, and the triangular solve. Each operand and result that is a matrix is
// [batch, parts, rows, columns] of float32 or float64, with two parts if it is complex.
#pragma once

#include "graph/ops/rules.h"
#include "loops/writer.h"

namespace flambeau {

/// Gaussian elimination with partial pivoting. It gives L below the diagonal and U from there on,
/// the operand's row that each of theirs stands for, as int64 [batch, n], and the sign of that
/// permutation, as [batch]. A singular matrix leaves a zero on the diagonal.
struct Lu {
  static constexpr std::string_view name = "lu";
  static auto fields() { return std::tuple{}; }
  bool operator==(const Lu&) const = default;

  static Types infer(Operands& in);
  static void write(Writer& w, const Tensors& in, const Arrays& out);
};

/// The lower triangular L for which the operand is L L^H. It reads the lower triangle alone. The
/// diagonal of L is positive only as far as the operand is positive definite.
struct Cholesky {
  static constexpr std::string_view name = "cholesky";
  static auto fields() { return std::tuple{}; }
  bool operator==(const Cholesky&) const = default;

  static TensorType infer(Operands& in);
  static void write(Writer& w, const Tensors& in, const Array& out);
};

/// (L, B) to the X for which L X = B, by the lower triangle of L.
struct TriangularSolve {
  bool unit = false;  ///< Whether the diagonal is taken for ones.

  static constexpr std::string_view name = "triangular_solve";
  static auto fields() { return std::tuple{Field{"unit", &TriangularSolve::unit}}; }
  bool operator==(const TriangularSolve&) const = default;

  static TensorType infer(Operands& in);
  static Access access(int64_t operand) { return operand == 0 ? Access::Repeated : Access::Once; }
  void write(Writer& w, const Tensors& in, const Array& out) const;
};

/// Householder's QR, with LAPACK's signs. Its operand and results are transposed, so that a column
/// lies in order. It gives the first `columns` of Q, and R, which has the operand's shape and
/// something else below its diagonal.
struct Qr {
  Expr columns = 0;

  static constexpr std::string_view name = "qr";
  static auto fields() { return std::tuple{Field{"columns", &Qr::columns}}; }
  bool operator==(const Qr&) const = default;

  Types infer(Operands& in) const;
  void write(Writer& w, const Tensors& in, const Arrays& out) const;
};

/// One-sided Jacobi: for float64 X, it gives J X and J, where J is unitary and the rows of J X are
/// orthogonal. The largest element of X should be near one.
struct Jacobi {
  static constexpr std::string_view name = "jacobi";
  static auto fields() { return std::tuple{}; }
  bool operator==(const Jacobi&) const = default;

  static Types infer(Operands& in);
  static void write(Writer& w, const Tensors& in, const Arrays& out);
};

}  // namespace flambeau
