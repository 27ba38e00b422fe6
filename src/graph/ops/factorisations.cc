// Each task takes one matrix, and works in its result's memory, with vectors along the rows.
#include "graph/ops/factorisations.h"

#include <cfloat>

#include "expr/complex.h"
#include "loops/reduction.h"

namespace flambeau {
namespace {

/// One matrix of a batch, in memory. Its elements are complex if it has two parts.
class Matrix {
 public:
  using Element = std::function<Expr(const Expr& column)>;

  Matrix(Writer& w, Array memory, Shape shape, Expr batch)
      : w_(w), memory_(std::move(memory)), shape_(std::move(shape)), batch_(std::move(batch)) {}

  const Expr& rows() const { return shape_[2]; }
  const Expr& columns() const { return shape_[3]; }

  static Expr element_of(const Tensor& x, const Expr& batch, const Expr& i, const Expr& j) {
    const Expr re = x({batch, 0, i, j});
    return x.size(1).is(1) ? re : complex(re, x({batch, 1, i, j}));
  }
  Expr operator()(const Expr& i, const Expr& j) const {
    return element_of(flat(memory_.memory, shape_), batch_, i, j);
  }
  /// Reads the element now, so that later stores do not change the returned value.
  Expr hold(const Expr& i, const Expr& j) const { return w_.let("element", (*this)(i, j)); }

  void set(const Expr& i, const Expr& j, const Expr& value) const {
    const Expr z = w_.let("value", cast((*this)(i, j).type(), value));
    w_.store(memory_[flatten({batch_, 0, i, j}, shape_)], real(z));
    if (!shape_[1].is(1)) w_.store(memory_[flatten({batch_, 1, i, j}, shape_)], imag(z));
  }

  void for_columns(const Range& range, const Writer::LoopBody& body) const {
    constexpr int64_t kLanes = 16;
    const Expr count = max(range.count, 0);
    if (proved(columns() < kLanes / 2)) {
      return w_.loop("j", count, [&](const Expr& j) { body(range.first + j); });
    }
    w_.vector_loop(count, kLanes, [&](const Expr& j) { body(range.first + j); });
  }
  Range from(const Expr& column) const { return {column, columns() - column}; }

  void set_row(const Expr& i, const Range& range, const Element& element) const {
    for_columns(range, [&](const Expr& j) { set(i, j, element(j)); });
  }
  void fill(const std::function<Expr(const Expr&, const Expr&)>& element) const {
    w_.loop("i", rows(), [&](const Expr& i) { set_row(i, from(0), std::bind_front(element, i)); });
  }
  void fill(const Tensor& x) const { fill(std::bind_front(element_of, x, batch_)); }

  /// Subtracts `factor * element(j)` from each column j of row `i` within `range`.
  void subtract(const Expr& i, const Range& range, const Expr& factor,
                const Element& element) const {
    const Expr held = w_.let("factor", factor);
    set_row(i, range, [&](const Expr& j) { return (*this)(i, j) - held * element(j); });
  }
  Element row(const Expr& i) const { return std::bind_front(*this, i); }

  /// Replaces the two elements of rows `p` and `q` in each column by `mix` of them.
  void mix_rows(const Expr& p, const Expr& q, const std::function<Exprs(const Exprs&)>& mix) const {
    for_columns(from(0), [&](const Expr& j) {
      const Exprs mixed = mix({hold(p, j), hold(q, j)});
      set(p, j, mixed[0]);
      set(q, j, mixed[1]);
    });
  }

  Expr sum(const Range& range, const Element& term) const {
    const Expr total = reduce_over(Combiner::Sum, {max(range.count, 0)},
                                   [&](const Index& k) { return term(range.first + k[0]); });
    const Reductions style = proved(columns() < 8) ? Reductions::Serial : Reductions::Vectorised;
    return w_.let("sum", lower_reductions(w_, total, style));
  }
  /// The sum of row `i` times the conjugate of `element`.
  Expr dot(const Expr& i, const Range& range, const Element& element) const {
    return sum(range, [&](const Expr& j) { return (*this)(i, j) * conj(element(j)); });
  }
  Expr squares(const Expr& i, const Range& range) const {
    return sum(range, [&](const Expr& j) { return norm((*this)(i, j)); });
  }

 private:
  Writer& w_;
  Array memory_;
  Shape shape_;
  Expr batch_;
};

const TensorType& require_stack(const Operands& in, int64_t count) {
  in.require_count(count, count);
  const TensorType& x = in[count - 1];
  require(x.rank() == 4 && (x.shape[1].is(1) || x.shape[1].is(2)) &&
              (x.dtype == DType::F32 || x.dtype == DType::F64),
          "expected [batch, parts, rows, columns] of float32 or float64, got ", x);
  return x;
}

/// With as many columns as it has rows.
TensorType squared(const TensorType& x) { return {x.dtype, with(x.shape, 3, x.shape[2])}; }

Expr task_for_matrix(Writer& w, const Tensor& x, int64_t passes = 1) {
  return w.tasks({x.size(0)}, element_count(x.shape()) * (x.size(2) + 8) * passes)[0];
}

void for_rows_after(Writer& w, const Expr& k, const Expr& rows, const Writer::LoopBody& body) {
  w.loop("i", max(rows - k - 1, 0), [&](const Expr& i) { body(k + 1 + i); });
}

Expr identity_element(const Expr& i, const Expr& j) { return eq(i, j); }

}  // namespace

Types Lu::infer(Operands& in) {
  const TensorType& x = require_stack(in, 1);
  in.assume_type(0, "matrix", squared(x));
  return {x, {DType::I64, {x.shape[0], x.shape[2]}}, {x.dtype, {x.shape[0]}}};
}

void Lu::write(Writer& w, const Tensors& in, const Arrays& out) {
  const Expr batch = task_for_matrix(w, in[0]), &n = in[0].size(2), sign = out[2][batch];
  const Matrix a(w, out[0], in[0].shape(), batch);
  const Array order{out[1].memory, batch * n};
  const auto size = [](const Expr& z) { return abs(real(z)) + abs(imag(z)); };
  a.fill(in[0]);
  w.loop("i", n, [&](const Expr& i) { w.store(order[i], cast(DType::I64, i)); });
  w.store(sign, cast(sign.type(), 1));
  w.loop("k", n, [&](const Expr& k) {
    const Expr best = w.cell("best", k), largest = w.cell("largest", size(a(k, k)));
    for_rows_after(w, k, n, [&](const Expr& i) {
      const Expr is_larger = w.let("is_larger", size(a(i, k)) > largest);
      w.store(best, select(is_larger, i, best));
      w.store(largest, select(is_larger, size(a(i, k)), largest));
    });
    const Expr p = w.let("p", best), displaced = w.let("displaced", order[k]);
    a.mix_rows(k, p, [](const Exprs& pair) { return Exprs{pair[1], pair[0]}; });
    w.store(order[k], order[p]);
    w.store(order[p], displaced);
    w.store(sign, select(eq(p, k), sign, -sign));
    const Expr pivot = a.hold(k, k);
    w.branch(ne(pivot, 0), [&] {
      for_rows_after(w, k, n, [&](const Expr& i) {
        a.set(i, k, a(i, k) / pivot);
        a.subtract(i, a.from(k + 1), a(i, k), a.row(k));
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
  constexpr int64_t kBlock = 64;
  const Tensor& given = in[1];
  const Index task = w.tasks({given.size(0), ceil_div(given.size(3), kBlock)},
                             element_count(given.shape()) * (given.size(2) + 8));
  const Matrix x(w, out, given.shape(), task[0]);
  const Range block{task[1] * kBlock, min(x.columns() - task[1] * kBlock, kBlock)};
  const auto l = std::bind_front(Matrix::element_of, in[0], task[0]);
  w.loop("i", x.rows(), [&](const Expr& i) {
    x.set_row(i, block, std::bind_front(Matrix::element_of, given, task[0], i));
    w.loop("k", i, [&](const Expr& k) { x.subtract(i, block, l(i, k), x.row(k)); });
    if (unit) return;
    const Expr diagonal = w.let("diagonal", l(i, i));
    x.set_row(i, block, [&](const Expr& j) { return x(i, j) / diagonal; });
  });
}

Types Qr::infer(Operands& in) const {
  const TensorType& x = require_stack(in, 1);
  require(columns.type() == DType::Index, columns, " is not a size");
  in.assume(0 <= columns && columns <= x.shape[3], "Q does not have ", columns, " columns");
  return {{x.dtype, with(x.shape, 2, columns)}, x};
}

// Reflection k is I - tau v v^H. The first element of v is 1, and the rest are stored in R's zero
// triangle.
void Qr::write(Writer& w, const Tensors& in, const Arrays& out) const {
  const Shape& shape = in[0].shape();
  const Expr batch = task_for_matrix(w, in[0], 4), steps = min(shape[2], shape[3]);
  const Matrix q(w, out[0], with(shape, 2, columns), batch), r(w, out[1], shape, batch);
  const Matrix taus(w, w.allocate("taus", in[0].dtype(), shape[1] * steps), {1, shape[1], 1, steps},
                    0);
  const auto reflect = [&](const Matrix& x, const Expr& i, const Expr& k, const Expr& tau) {
    const Expr along = w.let("along", tau * (x(i, k) + x.dot(i, r.from(k + 1), r.row(k))));
    x.set(i, k, x(i, k) - along);
    x.subtract(i, r.from(k + 1), along, r.row(k));
  };
  r.fill(in[0]);
  w.loop("k", steps, [&](const Expr& k) {
    const Expr alpha = r.hold(k, k), rest = r.squares(k, r.from(k + 1));
    const Expr length = sqrt(norm(alpha) + rest), is_done = eq(rest, 0) && eq(imag(alpha), 0);
    const Expr beta = w.let("beta", select(real(alpha) < 0, length, -length));
    taus.set(0, k, select(is_done, 0, (beta - alpha) / beta));
    w.branch(!is_done, [&] {
      r.set(k, k, beta);
      r.set_row(k, r.from(k + 1), [&](const Expr& j) { return r(k, j) / (alpha - beta); });
      for_rows_after(w, k, r.rows(), [&](const Expr& i) { reflect(r, i, k, conj(taus(0, k))); });
    });
  });
  q.fill(identity_element);
  w.loop("back", steps, [&](const Expr& back) {
    const Expr k = steps - 1 - back;
    for_rows_after(w, k - 1, columns, [&](const Expr& i) { reflect(q, i, k, taus(0, k)); });
  });
}

Types Jacobi::infer(Operands& in) {
  const TensorType& x = require_stack(in, 1);
  require(x.dtype == DType::F64, "expected float64, got ", x);
  return {x, squared(x)};
}

void Jacobi::write(Writer& w, const Tensors& in, const Arrays& out) {
  // It converges quadratically, in about ten sweeps. A row below kNegligible is only rounding
  // noise.
  constexpr int64_t kMostSweeps = 60, kLikelyPasses = 50;
  constexpr double kNegligible = 1e-40;
  const Shape& shape = in[0].shape();
  const Expr batch = task_for_matrix(w, in[0], kLikelyPasses);
  const Matrix x(w, out[0], shape, batch), turns(w, out[1], with(shape, 3, shape[2]), batch);
  x.fill(in[0]);
  turns.fill(identity_element);
  const Expr tolerance = sqrt(cast(DType::F64, shape[3])) * DBL_EPSILON;
  const Expr has_turned = w.cell("has_turned", true);
  const auto orthogonalise = [&](const Expr& p, const Expr& q) {
    const Expr alpha = x.squares(p, x.from(0)), beta = x.squares(q, x.from(0));
    const Expr gamma = x.dot(p, x.from(0), x.row(q)), size = w.let("size", sqrt(norm(gamma)));
    w.branch(size > tolerance * sqrt(alpha * beta) && min(alpha, beta) > kNegligible, [&] {
      const Expr zeta = (beta - alpha) / (2 * size), root = sqrt(1 + zeta * zeta);
      const Expr tangent = 1 / select(zeta < 0, zeta - root, zeta + root);
      const Expr cosine = w.let("cosine", 1 / sqrt(1 + tangent * tangent));
      const Expr sine = w.let("sine", gamma * (cosine * tangent / size));
      const auto rotate = [&](const Exprs& pair) {
        return Exprs{pair[0] * cosine - sine * pair[1], conj(sine) * pair[0] + pair[1] * cosine};
      };
      x.mix_rows(p, q, rotate);
      turns.mix_rows(p, q, rotate);
      w.store(has_turned, true);
    });
  };
  w.loop("sweep", kMostSweeps, [&](const Expr&) {
    w.branch(has_turned, [&] {
      w.store(has_turned, false);
      w.loop("p", x.rows(), [&](const Expr& p) {
        for_rows_after(w, p, x.rows(), [&](const Expr& q) { orthogonalise(p, q); });
      });
    });
  });
}

}  // namespace flambeau
