// Factorisations of [batch..., rows, columns], real or complex, for the converters of torch.linalg.
#pragma once

#include "frontend/aten/support/shapes.h"

namespace flambeau::aten {

enum class Triangle : uint8_t { Lower, Upper };

/// Solves `a` X = `rhs`, reading only the given triangle of `a`. Batches broadcast.
Tensor solve_triangular(Builder& b, const Tensor& a, const Tensor& rhs, Triangle triangle,
                        bool has_unit_diagonal = false);

struct LuFactors {
  LuFactors(Builder& b, const Tensor& a);

  Tensor solve(Builder& b, const Tensor& rhs) const;
  /// The diagonal of U.
  Tensor pivots() const;

  Tensor packed;  ///< L below the diagonal, and U on and above it.
  Tensor order;   ///< The row permutation: [batch..., n]
  Tensor sign;    ///< The permutation's sign: [batch...]

 private:
  LuFactors(const Shape& batch, const Values& results);
};

/// Reads the lower triangle, and returns the lower triangular factor.
Tensor cholesky(Builder& b, const Tensor& a);

/// The first columns of the product of the Householder reflections that are stored below the
/// diagonal of `a`, as LAPACK stores them.
Tensor product_of_reflections(Builder& b, const Tensor& a, const Tensor& taus);

// These work in float64, and leave the rounding to the caller.

/// Q, of `columns` columns, and R, of as many rows.
Tensors qr(Builder& b, const Tensor& a, const Expr& columns);
/// U, the singular values in descending order, and V^H. With `is_full`, U and V^H are square.
Tensors svd(Builder& b, const Tensor& a, bool is_full);
/// The eigenvalues of a Hermitian matrix from the lowest up, and an eigenvector in each column.
Tensors eigh(Builder& b, const Tensor& a);

/// The Hermitian matrix that has that triangle of `a`.
Tensor hermitian(const Tensor& a, Triangle triangle);

}  // namespace flambeau::aten
