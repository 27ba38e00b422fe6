#include "frontend/aten/support/factorise.h"

#include "expr/traverse.h"
#include "frontend/aten/products.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"
#include "frontend/aten/support/statistics.h"

namespace flambeau::aten {
namespace {

/// To and from the [batch, parts, rows, columns] layout of graph/ops/factorisations.h.
Tensor stacked(const Tensor& x) {
  const Tensor all = reshape(x, {element_count(batch_of(x)), x.size(-2), x.size(-1)});
  return is_complex(x.dtype()) ? move_axis(as_real(all), 3, 1) : unsqueeze(all, 1);
}

Tensor unstacked(const Shape& batch, const Tensor& y) {
  return reshape(y.size(1).is(1) ? y : as_complex(move_axis(y, 1, 3)),
                 joined(batch, {y.size(2), y.size(3)}));
}

Ints matrix_axes(const Tensor& x) { return {x.rank() - 2, x.rank() - 1}; }

/// A matrix in float64, divided by a power of two so that no square of an element overflows.
struct Scaled {
  Scaled(Builder& b, const Tensor& a)
      : scale(b.emit(transform(
            reduce(Combiner::Max, transform(cast(widest(a.dtype()), a), abs), matrix_axes(a)),
            [](const Expr& e) {
              return select(e > 0 && e < INFINITY, call("exp2", {call("logb", {e})}), 1);
            }))),
        matrix(b.emit(compute(
            a.shape(), [&](const Index& i) { return cast(widest(a.dtype()), a(i)) / scale(i); }))) {
  }

  /// Undoes the scaling, for a result that is proportional to the operand.
  Tensor restore(const Tensor& x) const {
    return compute(x.shape(), [&](const Index& i) { return x(i) * scale(i); });
  }

  Tensor scale, matrix;
};

Tensors rotate_rows(Builder& b, const Tensor& x) {
  return mapped(b.emit_all(Jacobi(), {stacked(x)}),
                [&](const Value& y) { return unstacked(batch_of(x), y); });
}

/// Gives a function that takes the first `count` rows of a matrix, in the order of `keys`, which
/// are [batch..., rows, 1].
std::function<Tensor(const Tensor&, const Expr&)> sorting_by(Builder& b, const Tensor& keys,
                                                             bool descending) {
  const int64_t axis = keys.rank() - 2;
  const Tensor order = b.emit(Argsort{axis, descending}, {keys});
  return [=](const Tensor& x, const Expr& count) {
    return gather_along(x, axis, compute(with(x.shape(), axis, count), order));
  };
}

}  // namespace

// Reversing the rows and the columns of an upper triangle gives a lower one.
Tensor solve_triangular(Builder& b, const Tensor& a, const Tensor& rhs, Triangle triangle,
                        bool has_unit_diagonal) {
  const Shape batch = broadcast_shape(b, {batch_of(a), batch_of(rhs)});
  const int64_t rows = std::ssize(batch);
  const auto in_order = [&](const Tensor& x, const Ints& axes) {
    const Tensor all = broadcast_batch(b, x, batch);
    return triangle == Triangle::Upper ? flip(all, axes) : all;
  };
  const Value x = b.emit(TriangularSolve{has_unit_diagonal},
                         {stacked(in_order(a, {rows, rows + 1})), stacked(in_order(rhs, {rows}))});
  return in_order(unstacked(batch, x), {rows});
}

LuFactors::LuFactors(Builder& b, const Tensor& a)
    : LuFactors(batch_of(a), b.emit_all(Lu(), {stacked(a)})) {}

LuFactors::LuFactors(const Shape& batch, const Values& results)
    : packed(unstacked(batch, results[0])),
      order(reshape(results[1], joined(batch, {packed.size(-1)}))),
      sign(reshape(results[2], batch)) {}

Tensor LuFactors::solve(Builder& b, const Tensor& rhs) const {
  const Tensors in = broadcast(b, {rhs, unsqueeze(order, order.rank())});
  const Tensor permuted = gather_along(in[0], in[0].rank() - 2, in[1]);
  return solve_triangular(b, packed, solve_triangular(b, packed, permuted, Triangle::Lower, true),
                          Triangle::Upper);
}

Tensor LuFactors::pivots() const {
  return diagonal(packed, 0, packed.rank() - 2, packed.rank() - 1);
}

Tensor cholesky(Builder& b, const Tensor& a) {
  return unstacked(batch_of(a), b.emit(Cholesky(), {stacked(a)}));
}

Tensors qr(Builder& b, const Tensor& a, const Expr& columns) {
  const Scaled x(b, a);
  const Tensors factors =
      mapped(b.emit_all(Qr{columns}, {stacked(transposed(x.matrix))}),
             [&](const Value& y) { return transposed(unstacked(batch_of(a), y)); });
  const Tensor r = compute(with(a.shape(), a.rank() - 2, columns), [&](const Index& i) {
    return select(i.end()[-2] <= i.back(), factors[1](i), 0);
  });
  return {factors[0], x.restore(r)};
}

// Rotations make the columns orthogonal, and their lengths are the singular values. A QR of them
// then gives U, which is orthonormal even where a column is zero.
Tensors svd(Builder& b, const Tensor& a, bool is_full) {
  const Expr &m = a.size(-2), &n = a.size(-1), k = min(m, n);
  if (guess(m) < guess(n)) {
    const Tensors turned = svd(b, adjoint(a), is_full);
    return {adjoint(turned[2]), turned[1], adjoint(turned[0])};
  }
  const Scaled x(b, a);
  check_all(b, transform(x.matrix, [](const Expr& e) { return norm(e) < INFINITY; }),
            "cannot find the singular values of a matrix with an infinity or a NaN");
  const Tensors rotated = rotate_rows(b, transposed(x.matrix));
  const int64_t last = a.rank() - 1;
  const Tensor lengths = b.emit(transform(sum(transform(rotated[0], norm), {last}), sqrt));
  const auto sorted = sorting_by(b, lengths, /*descending=*/true);
  const Tensors factors = qr(b, transposed(sorted(rotated[0], k)), is_full ? m : k);
  const Tensor u = compute(factors[0].shape(), [&](const Index& i) {
    const Expr sign = real(read_or(factors[1], with(i, last - 1, i.back()), 1));
    return select(sign < 0, -factors[0](i), factors[0](i));
  });
  return {u, squeeze(x.restore(sorted(lengths, k)), {last}),
          transform(sorted(rotated[1], is_full ? n : k), conj)};
}

// A shift makes the matrix positive definite, and its singular vectors are then its eigenvectors.
Tensors eigh(Builder& b, const Tensor& a) {
  const Scaled x(b, a);
  const Tensor size = b.emit(vector_norm(x.matrix, matrix_axes(a), 2));
  check_all(b, transform(size, [](const Expr& e) { return e < INFINITY; }),
            "cannot find the eigenvalues of a matrix with an infinity or a NaN");
  const Tensor turns =
      rotate_rows(b, compute(a.shape(), [&](const Index& i) {
                    return x.matrix(i) + select(eq(i.end()[-2], i.back()), 2 * size(i), 0);
                  }))[1];
  const Tensor applied = matmul(b, turns, x.matrix);
  const int64_t last = a.rank() - 1;
  const Tensor values = b.emit(
      sum(compute(a.shape(), [&](const Index& i) { return real(applied(i) * conj(turns(i))); }),
          {last}));
  const auto sorted = sorting_by(b, values, /*descending=*/false);
  return {squeeze(x.restore(sorted(values, a.size(-1))), {last}),
          adjoint(sorted(turns, a.size(-1)))};
}

Tensor hermitian(const Tensor& a, Triangle triangle) {
  const Tensor lower = triangle == Triangle::Lower ? a : adjoint(a), upper = adjoint(lower);
  return compute(a.shape(), [&](const Index& i) {
    const Expr &row = i.end()[-2], &column = i.back();
    return select(column < row, lower(i), select(eq(column, row), real(lower(i)), upper(i)));
  });
}

}  // namespace flambeau::aten
