#include "loops/tensor.h"

#include <cmath>
#include "base/error.h"
#include "expr/traverse.h"

namespace flambeau {

Expr Tensor::operator()(const Index& index) const {
  require(index.size() == shape_.size(), "a tensor of rank ", rank(), " is read with ",
          index.size(), " indices");
  ExprMap replacements;
  for (int64_t axis = 0; axis < rank(); ++axis) {
    replacements.emplace(coordinate(axis, shape_[axis]), index[axis]);
  }
  return substitute(element_, replacements);
}

Index coordinates(const Shape& shape) {
  return mapped(sequence(0, std::ssize(shape)), [&](int64_t axis) {
    return shape[axis].is(1) ? 0 : coordinate(axis, shape[axis]);
  });
}

Tensor compute(const Shape& shape, const Formula& formula) {
  return {shape, formula(coordinates(shape))};
}

Expr reduce_over(Combiner combiner, const Shape& extents, const Formula& formula) {
  Exprs counters;
  const Index index = mapped(extents, [&](const Expr& extent) {
    return extent.is(1) ? 0 : counters.emplace_back(counter("k", extent));
  });
  const Expr body = formula(index);
  // A sum starts from zero, which turns a lone -0 into 0.
  return counters.empty() && combiner == Combiner::Sum && is_float(body.type())
             ? body + 0
             : reduce(combiner, counters, body);
}

Tensor reduce(Combiner combiner, const Tensor& x, const Ints& axes) {
  return compute(with(x.shape(), axes, Shape(axes.size(), 1)), [&](const Index& i) {
    return reduce_over(combiner, picked(x.shape(), axes),
                       [&](const Index& k) { return x(with(i, axes, k)); });
  });
}

// Summing in float64 is exact for equal values of a narrower type. Float64 data has no wider type,
// so a second pass adds the mean of the residuals.
Tensor wide_mean(const Tensor& x, const Ints& axes) {
  if (is_complex(x.dtype())) {
    const Tensor re = wide_mean({x.shape(), real(x.element())}, axes),
                 im = wide_mean({x.shape(), imag(x.element())}, axes);
    return {re.shape(), complex(re.element(), im.element())};
  }
  const Expr count = cast(DType::F64, element_count(picked(x.shape(), axes)));
  const auto average = [&](const Expr& element) {
    const Tensor sum = reduce(Combiner::Sum, {x.shape(), element}, axes);
    return Tensor(sum.shape(), sum.element() / count);
  };
  const Tensor first = average(cast(DType::F64, x.element()));
  if (x.dtype() != DType::F64) return first;
  const Expr rest = average(x.element() - first.element()).element();
  return {first.shape(), first.element() + select(abs(rest) < INFINITY, rest, 0)};
}

Tensor mean(const Tensor& x, const Ints& axes) {
  const Tensor wide = wide_mean(x, axes);
  return {wide.shape(), cast(widened(x.dtype()), wide.element())};
}

Tensor over_runs(Combiner combiner, const Tensor& x, int64_t length) {
  const int64_t last = x.rank() - 1;
  return compute(with(x.shape(), last, x.size(last) / length), [&](const Index& i) {
    return reduce_over(combiner, {length},
                       [&](const Index& k) { return x(with(i, last, i[last] * length + k[0])); });
  });
}

Tensor widen(const Tensor& x) { return {x.shape(), widen(x.element())}; }

Tensor flat(const Expr& memory, const Shape& shape) {
  return compute(shape, [&](const Index& i) { return load(memory, {flatten(i, shape)}); });
}

Tensor indexed(const Expr& memory, const Shape& shape) {
  return {shape, load(memory, coordinates(shape))};
}

Shape extents_of(const Exprs& counters) {
  return mapped(counters, [](const Expr& k) { return k.extent(); });
}

Expr element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), Expr(1), std::multiplies());
}

Expr flatten(const Index& index, const Shape& shape) {
  Expr offset = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) offset = offset * shape[axis] + index.at(axis);
  return offset;
}

Index unflatten(const Expr& offset, const Shape& shape) {
  const int64_t leading =
      std::ranges::find_if_not(shape, [](const Expr& n) { return n.is(1); }) - shape.begin();
  Index index(shape.size());
  Expr rest = offset;
  for (int64_t axis = std::ssize(shape) - 1; axis >= leading; --axis) {
    index[axis] = axis == leading ? rest : rest % shape[axis];
    rest = rest / shape[axis];
  }
  return index;
}

// Leading and trailing axes that both shapes share are passed through, with no division.
Index reshape_index(const Index& index, const Shape& from, const Shape& to) {
  const int64_t from_rank = std::ssize(from), to_rank = std::ssize(to);
  const int64_t shortest = std::min(from_rank, to_rank);
  int64_t head = 0, tail = 0;
  while (head < shortest && from[head] == to[head]) ++head;
  while (head + tail < shortest && from[from_rank - 1 - tail] == to[to_rank - 1 - tail]) ++tail;
  const Expr offset =
      flatten(part(index, head, from_rank - tail), part(from, head, from_rank - tail));
  return joined(joined(part(index, 0, head), unflatten(offset, part(to, head, to_rank - tail))),
                part(index, from_rank - tail));
}

Index with(Index index, const Ints& axes, const Index& values) {
  for (size_t i = 0; i < axes.size(); ++i) index.at(axes[i]) = values.at(i);
  return index;
}

}  // namespace flambeau
