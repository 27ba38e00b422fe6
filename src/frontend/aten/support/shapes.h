// PyTorch's rules for shapes. What cannot be proved about a size is checked on each call.
#pragma once

#include "frontend/aten/converter.h"
#include "loops/views.h"

namespace flambeau::aten {

/// Checks that `x` has this shape, and returns it with the size expressions of `shape`.
Tensor with_shape(Builder& b, const Tensor& x, const Shape& shape);
/// `x` reshaped; one size may be -1.
Tensor view_as(Builder& b, const Tensor& x, Shape shape);

/// A symbolic size may be 1 at run time, so use `broadcast_to`, not `expand`, to reach this shape.
Shape broadcast_shape(Builder& b, const std::vector<Shape>& shapes);
Tensor broadcast_to(Builder& b, const Tensor& x, const Shape& shape);
Tensors broadcast(Builder& b, const Tensors& tensors);
/// Applies `function` to the matching elements of tensors that broadcast.
Tensor zip(Builder& b, const Tensors& tensors, const Formula& function);

/// The sizes ahead of the rows and the columns.
inline Shape batch_of(const Tensor& matrices) {
  require(matrices.rank() >= 2, "expected matrices");
  return part(matrices.shape(), 0, matrices.rank() - 2);
}
inline Tensor broadcast_batch(Builder& b, const Tensor& matrices, const Shape& batch) {
  return broadcast_to(b, matrices, joined(batch, {matrices.size(-2), matrices.size(-1)}));
}

inline Ints every_axis(const Tensor& x) { return sequence(0, x.rank()); }
inline Tensor flattened(const Tensor& x) { return reshape(x, {element_count(x.shape())}); }
/// With its last two axes swapped, if it has two.
inline Tensor transposed(const Tensor& x) {
  return x.rank() < 2 ? x : transpose(x, x.rank() - 2, x.rank() - 1);
}
/// The conjugate transpose.
inline Tensor adjoint(const Tensor& x) { return transform(transposed(x), conj); }
/// With leading axes of size one added, up to `rank`.
Tensor at_least(int64_t rank, const Tensor& x);
/// Reshapes a vector to rank `rank`, with its elements along `axis` and size one elsewhere.
Tensor along(const Tensor& vector, int64_t axis, int64_t rank);
/// Joins tensors whose other sizes must agree.
Tensor join_along(Builder& b, const Tensors& parts, int64_t axis);
Tensor stack(Builder& b, const Tensors& parts, int64_t axis);

/// A shape or an index, with its entries [begin, end) replaced by `middle`.
inline Exprs spliced(const Exprs& items, int64_t begin, int64_t end, const Exprs& middle) {
  return joined(joined(part(items, 0, begin), middle), part(items, end));
}

/// Counts a negative position from the end.
inline Expr from_end(const Expr& position, const Expr& size) {
  return select(position < 0, position + size, position);
}

}  // namespace flambeau::aten
