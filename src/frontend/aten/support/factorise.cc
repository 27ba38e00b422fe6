#include "frontend/aten/support/factorise.h"

#include "expr/traverse.h"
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

  void check_finite(Builder& b, std::string_view wanted) const {
    check_all(b, transform(matrix, [](const Expr& e) { return norm(e) < INFINITY; }),
              cat("cannot find the ", wanted, " of a matrix with an infinity or a NaN"));
  }

  Tensor scale, matrix;
};

/// The product of the reflections, times `count` columns. Those are the rows of the real `vectors`,
/// continued as the identity matrix is. The result has a row for each.
Tensor reflected(Builder& b, const Reflect& op, const Tensor& reflections, const Tensor& taus,
                 const Expr& count, const std::optional<Tensor>& vectors = std::nullopt) {
  const Tensor columns = compute(with(reflections.shape(), 2, count), [&](const Index& i) {
    const Expr unit = cast(reflections.dtype(), eq(i[2], i[3]));
    return select(eq(i[1], 0), vectors ? read_or(*vectors, with(i, 1, 0), unit) : unit, 0);
  });
  return b.emit(op, {reflections, taus, columns});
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

Tensor product_of_reflections(Builder& b, const Tensor& a, const Tensor& taus) {
  const Tensor rows = reflected(b, {}, b.emit(Copy(), {stacked(transposed(a))}),
                                stacked(unsqueeze(taus, taus.rank() - 1)), a.size(-1));
  return transposed(unstacked(batch_of(a), rows));
}

Tensors qr(Builder& b, const Tensor& a, const Expr& columns) {
  const Scaled x(b, a);
  const Values found = b.emit_all(Qr(), {stacked(transposed(x.matrix))});
  const Tensor packed = transposed(unstacked(batch_of(a), found[0]));
  const Tensor r = compute(with(a.shape(), a.rank() - 2, columns), [&](const Index& i) {
    return select(i.end()[-2] <= i.back(), packed(i), 0);
  });
  return {transposed(unstacked(batch_of(a), reflected(b, {}, found[0], found[1], columns))),
          x.restore(r)};
}

// A dynamic matrix that turns out to be wide gets rows of zeros. No rotation mixes those with the
// other rows, and their singular values sort last.
Tensors svd(Builder& b, const Tensor& a, bool is_full) {
  const Expr &m = a.size(-2), &n = a.size(-1), k = min(m, n);
  if (guess(m) < guess(n)) {
    const Tensors turned = svd(b, adjoint(a), is_full);
    return {adjoint(turned[2]), turned[1], adjoint(turned[0])};
  }
  const Scaled x(b, a);
  x.check_finite(b, "singular values");
  const Tensor tall = pad(stacked(transposed(x.matrix)), Exprs(4), {0, 0, 0, max(n - m, 0)}, 0);
  const Values found = b.emit_all(Bidiagonalise(), {tall});
  const auto from_band = [&](const Diagonalise& op) { return Tensor(b.emit(op, {found[4]})); };
  const Tensor values = transposed(from_band({})), sizes = transform(values, abs);
  const auto sorted = sorting_by(b, sizes, /*descending=*/true);
  const Tensor rotations = from_band({.vectors = true});
  const Tensor right = compute(rotations.shape(), [&](const Index& i) {
    return select(values(i) < 0, -rotations(i), rotations(i));
  });
  const Tensor u = reflected(b, {}, found[0], found[1], is_full ? m : k,
                             sorted(from_band({.vectors = true, .left = true}), k));
  const Tensor v = reflected(b, {1}, found[2], found[3], is_full ? n : k, sorted(right, n));
  return {transposed(unstacked(batch_of(a), slice(u, 3, 0, m))),
          squeeze(x.restore(unstacked(batch_of(a), sorted(sizes, k))), {a.rank() - 1}),
          transform(unstacked(batch_of(a), v), conj)};
}

Tensors eigh(Builder& b, const Tensor& a) {
  const Scaled x(b, a);
  const Expr& n = a.size(-1);
  x.check_finite(b, "eigenvalues");
  const Values found = b.emit_all(Tridiagonalise(), {stacked(transposed(x.matrix))});
  const Tensor values = transposed(b.emit(Diagonalise{.symmetric = true}, {found[2]}));
  const Tensor vectors = b.emit(Diagonalise{.symmetric = true, .vectors = true}, {found[2]});
  const auto sorted = sorting_by(b, values, /*descending=*/false);
  return {squeeze(x.restore(unstacked(batch_of(a), sorted(values, n))), {a.rank() - 1}),
          transposed(unstacked(batch_of(a),
                               reflected(b, {1}, found[0], found[1], n, sorted(vectors, n))))};
}

Tensor hermitian(const Tensor& a, Triangle triangle) {
  const Tensor lower = triangle == Triangle::Lower ? a : adjoint(a), upper = adjoint(lower);
  return compute(a.shape(), [&](const Index& i) {
    const Expr &row = i.end()[-2], &column = i.back();
    return select(column < row, lower(i), select(eq(column, row), real(lower(i)), upper(i)));
  });
}

}  // namespace flambeau::aten
