#include "graph/ops/reflections.h"

#include "graph/ops/matrix.h"

namespace flambeau {
namespace {

Shape taus_of(const Shape& x, const Expr& count) { return {x[0], x[1], 1, count}; }
Shape band_of(const Shape& x) { return {x[0], 1, 2, x[2]}; }

/// A vector of the task's own, with elements like those of `x`.
Matrix vector_like(Writer& w, const Tensor& x) {
  return {
      w, w.allocate("vector", x.dtype(), x.size(1) * x.size(3)), {1, x.size(1), 1, x.size(3)}, 0};
}

/// Finds the reflection whose adjoint zeroes row `k` of `x` after column `first`, and leaves a real
/// number in that column. Stores that number and the reflection in the row, and returns tau.
Expr find_reflection(Writer& w, const Matrix& x, const Expr& k, const Expr& first) {
  const Expr alpha = x.hold(k, first), rest = x.squares(k, x.from(first + 1));
  const Expr square = w.let("square", norm(alpha) + rest);
  const Expr is_done = (eq(rest, 0) && eq(imag(alpha), 0)) || square < kLeastSquare;
  const Expr beta = w.let("beta", select(real(alpha) < 0, sqrt(square), -sqrt(square)));
  w.branch(!is_done, [&] {
    const Expr factor = w.let("factor", 1 / (alpha - beta));
    x.set(k, first, beta);
    x.set_row(k, x.from(first + 1), [&](const Expr& j) { return x(k, j) * factor; });
  });
  return w.let("tau", select(is_done, 0, (beta - alpha) / beta));
}

/// Reflects row `i` of `x`. The vector is 1 at `first`, and `v` gives the elements after that.
void reflect_row(Writer& w, const Matrix& x, const Expr& i, const Expr& first,
                 const Matrix::Element& v, const Expr& tau) {
  const Expr along = w.let("along", tau * (x(i, first) + x.dot(i, x.from(first + 1), v)));
  x.set(i, first, x(i, first) - along);
  x.subtract(i, x.from(first + 1), along, v);
}

/// One step of QR. Returns its tau.
Expr clear_column(Writer& w, const Matrix& x, const Expr& k) {
  const Expr tau = find_reflection(w, x, k, k);
  w.branch(ne(tau, 0), [&] {
    for_rows_after(w, k, x.rows(),
                   [&](const Expr& i) { reflect_row(w, x, i, k, x.row(k), conj(tau)); });
  });
  return tau;
}

}  // namespace

Types Qr::infer(Operands& in) {
  const TensorType& x = require_stack(in, 1);
  return {x, {x.dtype, taus_of(x.shape, min(x.shape[2], x.shape[3]))}};
}

void Qr::write(Writer& w, const Tensors& in, const Arrays& out) {
  const Shape& shape = in[0].shape();
  const Expr batch = task_for_matrix(w, in[0], 2), steps = min(shape[2], shape[3]);
  const Matrix x(w, out[0], shape, batch), taus(w, out[1], taus_of(shape, steps), batch);
  x.fill(in[0]);
  w.loop("k", steps, [&](const Expr& k) { taus.set(0, k, clear_column(w, x, k)); });
}

Types Tridiagonalise::infer(Operands& in) {
  const TensorType& x = require_stack(in, 1);
  in.assume_type(0, "matrix", squared(x));
  return {x, {x.dtype, taus_of(x.shape, max(x.shape[2] - 1, 0))}, {x.dtype, band_of(x.shape)}};
}

// With p = tau A v and u = p - (tau p^H v / 2) v, the reflected A is A - v u^H - u v^H.
void Tridiagonalise::write(Writer& w, const Tensors& in, const Arrays& out) {
  const Shape& shape = in[0].shape();
  const Expr batch = task_for_matrix(w, in[0], 2), &n = shape[2], steps = max(n - 1, 0);
  const Matrix x(w, out[0], shape, batch), taus(w, out[1], taus_of(shape, steps), batch);
  const Matrix band(w, out[2], band_of(shape), batch);
  const Matrix v = vector_like(w, in[0]), u = vector_like(w, in[0]);
  x.fill(in[0]);
  w.loop("k", steps, [&](const Expr& k) {
    const Expr tau = find_reflection(w, x, k, k + 1);
    const Range rest = x.from(k + 1);
    taus.set(0, k, tau);
    w.branch(ne(tau, 0), [&] {
      v.set_row(0, rest, x.row(k));
      v.set(0, k + 1, 1);
      u.set_row(0, rest, [](const Expr&) { return 0; });
      for_rows_after(w, k, n, [&](const Expr& i) {
        u.set(0, i, u(0, i) + conj(x.dot(i, x.from(i), v.row(0))));
        u.subtract(0, x.from(i + 1), -v(0, i), x.row(i));
      });
      u.set_row(0, rest, [&](const Expr& j) { return u(0, j) * tau; });
      u.subtract(0, rest, tau * v.dot(0, rest, u.row(0)) * 0.5, v.row(0));
      for_rows_after(w, k, n, [&](const Expr& i) {
        const Expr of_u = conj(u.hold(0, i)), of_v = conj(v.hold(0, i));
        x.set_row(i, x.from(i),
                  [&](const Expr& j) { return x(i, j) - (v(0, j) * of_u + u(0, j) * of_v); });
      });
    });
  });
  w.loop("k", n, [&](const Expr& k) {
    band.set(0, k, real(x(k, k)));
    band.set(1, k, select(k < steps, real(x(k, min(k + 1, steps))), 0));
  });
}

Types Bidiagonalise::infer(Operands& in) {
  const TensorType& x = require_stack(in, 1);
  const Expr& n = x.shape[2];
  in.assume(n <= x.shape[3], "expected no more columns than rows");
  return {x,
          {x.dtype, taus_of(x.shape, n)},
          squared(x),
          {x.dtype, taus_of(x.shape, max(n - 1, 0))},
          {x.dtype, band_of(x.shape)}};
}

// A reflection from the right makes A into A - tau (A v) v^H.
void Bidiagonalise::write(Writer& w, const Tensors& in, const Arrays& out) {
  const Shape& shape = in[0].shape();
  const Expr batch = task_for_matrix(w, in[0], 4), &n = shape[2], steps = max(n - 1, 0);
  const Matrix x(w, out[0], shape, batch), left_taus(w, out[1], taus_of(shape, n), batch);
  const Matrix right(w, out[2], with(shape, 3, n), batch);
  const Matrix right_taus(w, out[3], taus_of(shape, steps), batch);
  const Matrix band(w, out[4], band_of(shape), batch), product = vector_like(w, in[0]);
  x.fill(in[0]);
  right.fill([](const Expr&, const Expr&) { return 0; });
  w.loop("k", n, [&](const Expr& k) {
    left_taus.set(0, k, clear_column(w, x, k));
    band.set(0, k, real(x(k, k)));
    band.set(1, k, 0);
    w.branch(k < steps, [&] {
      for_rows_after(w, k, n, [&](const Expr& i) { right.set(k, i, conj(x(i, k))); });
      const Expr tau = find_reflection(w, right, k, k + 1);
      const Range rest = x.from(k + 1);
      right_taus.set(0, k, tau);
      band.set(1, k, real(right(k, k + 1)));
      right.set(k, k + 1, 1);
      product.set_row(0, rest, [](const Expr&) { return 0; });
      for_rows_after(w, k, n,
                     [&](const Expr& i) { product.subtract(0, rest, -right(k, i), x.row(i)); });
      for_rows_after(w, k, n, [&](const Expr& i) {
        x.subtract(i, rest, tau * conj(right(k, i)), product.row(0));
      });
    });
  });
}

TensorType Reflect::infer(Operands& in) const {
  const TensorType& x = require_stack(in, 3);
  require(in[0].rank() == 4 && in[1].rank() == 4 && offset >= 0,
          "expected four axes, and an offset that is not negative");
  const Expr &rows = in[0].shape[2], &count = in[1].shape[3];
  in.assume_type(0, "matrix of reflections", {x.dtype, with(x.shape, 2, rows)});
  in.assume_type(1, "row of taus", {x.dtype, taus_of(x.shape, count)});
  in.assume(count <= rows && count <= max(x.shape[3] - offset, 0), "there are too many taus");
  return x;
}

// A task's rows stay in the cache while the reflections stream past, the last one first.
void Reflect::write(Writer& w, const Tensors& in, const Array& out) const {
  constexpr int64_t kRowsInTask = 8;
  const Shape& shape = in[2].shape();
  const Expr& count = in[1].size(3);
  const Index task =
      w.tasks({shape[0], ceil_div(shape[2], kRowsInTask)}, element_count(shape) * (count + 8));
  const Matrix x(w, out, shape, task[0]);
  const Expr first = task[1] * kRowsInTask, rows = min(shape[2] - first, kRowsInTask);
  const auto row_of = [&](int64_t operand, const Expr& i) {
    return std::bind_front(Matrix::element_of, in[operand], task[0], i);
  };
  w.loop("i", rows, [&](const Expr& i) { x.set_row(first + i, x.from(0), row_of(2, first + i)); });
  w.loop("back", count, [&](const Expr& back) {
    const Expr k = count - 1 - back, tau = w.let("tau", row_of(1, 0)(k));
    w.branch(ne(tau, 0), [&] {
      w.loop("i", rows,
             [&](const Expr& i) { reflect_row(w, x, first + i, k + offset, row_of(0, k), tau); });
    });
  });
}

}  // namespace flambeau
