#include "graph/ops/factorisations.h"

#include "graph/ops/matrix.h"

namespace flambeau {

Types Lu::infer(Operands& in) {
  const TensorType& x = require_stack(in, 1);
  in.assume_type(0, "matrix", squared(x));
  return {x, {DType::I64, {x.shape[0], x.shape[2]}}, {x.dtype, {x.shape[0]}}};
}

// The columns are eliminated a panel at a time, and the rest of each row catches up after that.
void Lu::write(Writer& w, const Tensors& in, const Arrays& out) {
  constexpr int64_t kPanel = 16;
  const Expr batch = task_for_matrix(w, in[0]), &n = in[0].size(2), sign = out[2][batch];
  const Matrix a(w, out[0], in[0].shape(), batch);
  const Array order{out[1].memory, batch * n};
  const auto size = [](const Expr& z) { return abs(real(z)) + abs(imag(z)); };
  a.fill(in[0]);
  w.loop("i", n, [&](const Expr& i) { w.store(order[i], cast(DType::I64, i)); });
  w.store(sign, cast(sign.type(), 1));
  const auto eliminate = [&](const Expr& k, const Expr& end) {
    const Expr best = w.cell("best", k), largest = w.cell("largest", size(a(k, k)));
    for_rows_after(w, k, n, [&](const Expr& i) {
      const Expr is_larger = w.let("is_larger", size(a(i, k)) > largest);
      w.store(best, select(is_larger, i, best));
      w.store(largest, select(is_larger, size(a(i, k)), largest));
    });
    const Expr p = w.let("p", best), displaced = w.let("displaced", order[k]);
    a.mix_rows(k, p, a.from(0), [](const Exprs& pair) { return Exprs{pair[1], pair[0]}; });
    w.store(order[k], order[p]);
    w.store(order[p], displaced);
    w.store(sign, select(eq(p, k), sign, -sign));
    const Expr pivot = a.hold(k, k);
    w.branch(ne(pivot, 0), [&] {
      for_rows_after(w, k, n, [&](const Expr& i) {
        a.set(i, k, a(i, k) / pivot);
        a.subtract(i, {k + 1, end - k - 1}, a(i, k), a.row(k));
      });
    });
  };
  w.loop("panel", ceil_div(n, kPanel), [&](const Expr& panel) {
    const Expr first = panel * kPanel, end = min(first + kPanel, n);
    w.loop("k", end - first, [&](const Expr& k) { eliminate(first + k, end); });
    w.branch(end < n, [&] {
      for_rows_after(w, first, n, [&](const Expr& i) {
        a.subtract_rows(i, a.from(end), {first, min(i, end) - first}, a.row(i));
      });
    });
  });
}

TensorType Cholesky::infer(Operands& in) {
  in.assume_type(0, "matrix", squared(require_stack(in, 1)));
  return in[0];
}

void Cholesky::write(Writer& w, const Tensors& in, const Array& out) {
  const Matrix l(w, out, in[0].shape(), task_for_matrix(w, in[0]));
  l.fill(in[0]);
  w.loop("i", l.rows(), [&](const Expr& i) {
    w.loop("j", i, [&](const Expr& j) {
      l.set(i, j, (l(i, j) - l.dot(i, {0, j}, l.row(j))) / real(l(j, j)));
    });
    l.set(i, i, sqrt(real(l(i, i)) - l.squares(i, {0, i})));
    l.set_row(i, l.from(i + 1), [](const Expr&) { return 0; });
  });
}

TensorType TriangularSolve::infer(Operands& in) {
  in.assume_type(0, "matrix", squared(require_stack(in, 2)));
  return in[1];
}

void TriangularSolve::write(Writer& w, const Tensors& in, const Array& out) const {
  constexpr int64_t kBlock = kColumnsInRegisters;
  const Tensor& given = in[1];
  const Index task = w.tasks({given.size(0), ceil_div(given.size(3), kBlock)},
                             element_count(given.shape()) * (given.size(2) + 8));
  const Matrix result(w, out, given.shape(), task[0]);
  const Range block{task[1] * kBlock, min(result.columns() - task[1] * kBlock, kBlock)},
      own{0, block.count};
  // Each row is read many times, so the block is solved in a copy whose rows are adjacent.
  const Shape shape{1, given.size(1), given.size(2), min(given.size(3), kBlock)};
  const Matrix x(w, w.allocate("block", given.dtype(), element_count(shape)), shape, 0);
  const auto l = std::bind_front(Matrix::element_of, in[0], task[0]);
  w.loop("i", x.rows(), [&](const Expr& i) {
    x.set_row(i, own, [&](const Expr& j) {
      return Matrix::element_of(given, task[0], i, block.first + j);
    });
    x.subtract_rows(i, own, {0, i}, std::bind_front(l, i));
    if (!unit) {
      const Expr diagonal = w.let("diagonal", l(i, i));
      x.set_row(i, own, [&](const Expr& j) { return x(i, j) / diagonal; });
    }
    result.set_row(i, block, [&](const Expr& j) { return x(i, j - block.first); });
  });
}

}  // namespace flambeau
