// What the kernels of the factorisations share. They work in their results' memory, with vectors
// along the rows.
#pragma once

#include "expr/complex.h"
#include "graph/ops/rules.h"
#include "loops/reduction.h"

namespace flambeau {

/// A smaller sum of squares may have lost digits to underflow.
inline constexpr double kLeastSquare = 1e-300;

/// Enough for several vectors, whose sums hide one another's latency.
inline constexpr int64_t kColumnsInRegisters = 64;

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

  void for_columns(const Range& range, const Writer::LoopBody& body, int64_t lanes = kLanes) const {
    const Expr count = max(range.count, 0);
    if (proved(columns() < kLanes / 2)) {
      return w_.loop("j", count, [&](const Expr& j) { body(range.first + j); });
    }
    w_.vector_loop(count, lanes, [&](const Expr& j) { body(range.first + j); });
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
  /// Subtracts `factor(k)` times each row k of `others`, in order, while row `i` stays in
  /// registers.
  void subtract_rows(const Expr& i, const Range& range, const Range& others,
                     const Element& factor) const {
    const auto column = [&](const Expr& j) {
      const Expr start = (*this)(i, j), re = w_.cell("real", real(start));
      const Expr im = shape_[1].is(1) ? Expr() : w_.cell("imaginary", imag(start));
      const Expr rest = shape_[1].is(1) ? re : complex(re, im);
      w_.loop("k", others.count, [&](const Expr& k) {
        const Expr next =
            w_.let("rest", rest - factor(others.first + k) * (*this)(others.first + k, j));
        w_.store(re, real(next));
        if (!shape_[1].is(1)) w_.store(im, imag(next));
      });
      set(i, j, rest);
    };
    for_columns(range, column, proved(columns() <= kLanes) ? kLanes : kColumnsInRegisters);
  }
  Element row(const Expr& i) const { return std::bind_front(*this, i); }

  /// Replaces the two elements of rows `p` and `q` in each column by `mix` of them.
  void mix_rows(const Expr& p, const Expr& q, const Range& range,
                const std::function<Exprs(const Exprs&)>& mix) const {
    for_columns(range, [&](const Expr& j) {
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
  static constexpr int64_t kLanes = 16;

  Writer& w_;
  Array memory_;
  Shape shape_;
  Expr batch_;
};

inline const TensorType& require_stack(const Operands& in, int64_t count) {
  in.require_count(count, count);
  const TensorType& x = in[count - 1];
  require(x.rank() == 4 && (x.shape[1].is(1) || x.shape[1].is(2)) &&
              (x.dtype == DType::F32 || x.dtype == DType::F64),
          "expected [batch, parts, rows, columns] of float32 or float64, got ", x);
  return x;
}

/// With as many columns as it has rows.
inline TensorType squared(const TensorType& x) { return {x.dtype, with(x.shape, 3, x.shape[2])}; }

inline Expr task_for_matrix(Writer& w, const Tensor& x, int64_t passes = 1) {
  return w.tasks({x.size(0)}, element_count(x.shape()) * (x.size(2) + 8) * passes)[0];
}

inline void for_rows_after(Writer& w, const Expr& k, const Expr& rows,
                           const Writer::LoopBody& body) {
  w.loop("i", max(rows - k - 1, 0), [&](const Expr& i) { body(k + 1 + i); });
}

}  // namespace flambeau
