#include "loops/views.h"

namespace flambeau {

Tensor full(const Shape& shape, const Expr& value) { return {shape, value}; }

Tensor iota(const Shape& shape) {
  return compute(shape, [&](const Index& i) { return cast(DType::I64, flatten(i, shape)); });
}

Tensor cast(DType dtype, const Tensor& x) { return {x.shape(), cast(dtype, x.element())}; }

Tensor transform(const Tensor& x, const std::function<Expr(const Expr&)>& function) {
  return {x.shape(), function(x.element())};
}

Tensor as_real(const Tensor& z) {
  return compute(joined(z.shape(), {2}), [&](const Index& i) {
    return select(eq(i.back(), 0), real(z.element()), imag(z.element()));
  });
}

Tensor as_complex(const Tensor& pairs) {
  const Tensor re = pick(pairs, pairs.rank() - 1, 0), im = pick(pairs, pairs.rank() - 1, 1);
  return {re.shape(), complex(re.element(), im.element())};
}

Tensor reshape(const Tensor& x, const Shape& shape) {
  if (element_count(shape).is(0)) return full(shape, cast(x.dtype(), 0));
  return compute(shape, [&](const Index& i) { return x(reshape_index(i, shape, x.shape())); });
}

Tensor permute(const Tensor& x, const Ints& order) {
  return compute(picked(x.shape(), order),
                 [&](const Index& i) { return x(picked(i, inverse_permutation(order))); });
}

Tensor transpose(const Tensor& x, int64_t first, int64_t second) {
  Ints order = sequence(0, x.rank());
  std::swap(order.at(first), order.at(second));
  return permute(x, order);
}

Tensor move_axis(const Tensor& x, int64_t from, int64_t to) {
  return permute(x, inserted(without(sequence(0, x.rank()), from), to, from));
}

Tensor expand(const Tensor& x, const Shape& shape) {
  return compute(shape, [&](const Index& i) { return x(part(i, std::ssize(shape) - x.rank())); });
}

Tensor unsqueeze(const Tensor& x, int64_t axis) {
  return compute(inserted(x.shape(), axis, 1), [&](const Index& i) { return x(without(i, axis)); });
}

Tensor squeeze(const Tensor& x, const Ints& axes) {
  Ints kept = sequence(0, x.rank());
  std::erase_if(kept, [&](int64_t axis) { return contains(axes, axis); });
  return compute(picked(x.shape(), kept),
                 [&](const Index& i) { return x(with(Index(x.rank()), kept, i)); });
}

Tensor slice(const Tensor& x, int64_t axis, const Expr& start, const Expr& length,
             const Expr& step) {
  return compute(with(x.shape(), axis, length),
                 [&](const Index& i) { return x(with(i, axis, start + i[axis] * step)); });
}

Tensor pick(const Tensor& x, int64_t axis, const Expr& position) {
  return compute(without(x.shape(), axis),
                 [&](const Index& i) { return x(inserted(i, axis, position)); });
}

Tensor flip(const Tensor& x, const Ints& axes) {
  return compute(x.shape(), [&](Index i) {
    for (const int64_t axis : axes) i[axis] = x.size(axis) - 1 - i[axis];
    return x(i);
  });
}

Tensor pad(const Tensor& x, const Exprs& before, const Exprs& after, const Expr& fill) {
  const Shape shape = mapped(sequence(0, x.rank()), [&](int64_t axis) {
    return before[axis] + x.size(axis) + after[axis];
  });
  return compute(shape, [&](Index i) {
    for (int64_t axis = 0; axis < x.rank(); ++axis) i[axis] = i[axis] - before[axis];
    return read_or(x, i, fill);
  });
}

Tensor padded_to_multiple(const Tensor& x, int64_t count, int64_t axis) {
  const Exprs none(x.rank());
  const Expr extra = ceil_div(x.size(axis), count) * count - x.size(axis);
  return pad(x, none, with(none, axis < 0 ? axis + x.rank() : axis, extra), 0);
}

// Halving keeps the formula shallow however many parts there are.
Tensor concat(const Tensors& parts, int64_t axis) {
  if (parts.size() == 1) return parts[0];
  const int64_t middle = std::ssize(parts) / 2;
  const Tensor head = concat(part(parts, 0, middle), axis),
               tail = concat(part(parts, middle), axis);
  const Expr& border = head.size(axis);
  return compute(with(head.shape(), axis, border + tail.size(axis)), [&](const Index& i) {
    return guard(i[axis] < border, head(i), tail(with(i, axis, i[axis] - border)));
  });
}

Expr read_or(const Tensor& x, const Index& index, const Expr& fill) {
  Expr inside = true;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    inside = inside && in_range(index[axis], x.size(axis));
  }
  return guard(inside, x(index), cast(x.dtype(), fill));
}

Expr read_clamped(const Tensor& x, const Index& index) {
  if (element_count(x.shape()).is(0)) return cast(x.dtype(), 0);
  return x(mapped(sequence(0, x.rank()), [&](int64_t axis) {
    const Expr& i = index.at(axis);
    return proved(in_range(i, x.size(axis))) ? i : max(min(i, x.size(axis) - 1), 0);
  }));
}

}  // namespace flambeau
