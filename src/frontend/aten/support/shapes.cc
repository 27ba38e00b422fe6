#include "frontend/aten/support/shapes.h"

namespace flambeau::aten {
namespace {

void assume_equal(Builder& b, const Expr& ours, const Expr& theirs) {
  b.assume(eq(ours, theirs), "expected two sizes to match", {ours, theirs}, "{} and {}");
}

}  // namespace

Tensor with_shape(Builder& b, const Tensor& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  require(x.rank() == std::ssize(shape), "expected rank ", shape.size(), ", got ", x.rank());
  for (int64_t axis = 0; axis < x.rank(); ++axis) assume_equal(b, x.size(axis), shape[axis]);
  return compute(shape, x);
}

Tensor view_as(Builder& b, const Tensor& x, Shape shape) {
  const Expr count = element_count(x.shape());
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis].is(-1)) shape[axis] = count / element_count(without(shape, axis));
    b.assume(shape[axis] >= 0, "expected a size", {shape[axis]}, "{}");
  }
  b.assume(eq(count, element_count(shape)), "cannot view {} elements as {}",
           {count, element_count(shape)});
  return reshape(x, shape);
}

Shape broadcast_shape(Builder& b, const std::vector<Shape>& shapes) {
  Shape result;
  for (const Shape& shape : shapes) {
    if (shape.size() > result.size()) {
      result.insert(result.begin(), shape.size() - result.size(), 1);
    }
    auto ours = result.end() - std::ssize(shape);
    for (const Expr& size : shape) {
      if (!ours->is(1) && !size.is(1)) assume_equal(b, *ours, size);
      if (ours->is(1) || (size.as_int() && !size.is(1))) *ours = size;
      ++ours;
    }
  }
  return result;
}

Tensor broadcast_to(Builder& b, const Tensor& x, const Shape& shape) {
  require(x.rank() <= std::ssize(shape), "cannot broadcast rank ", x.rank(), " to rank ",
          shape.size());
  for (int64_t axis = -x.rank(); axis < 0; ++axis) {
    if (!x.size(axis).is(1)) assume_equal(b, x.size(axis), shape.end()[axis]);
  }
  return expand(x, shape);
}

Tensors broadcast(Builder& b, const Tensors& tensors) {
  const Shape shape =
      broadcast_shape(b, mapped(tensors, [](const Tensor& x) { return x.shape(); }));
  return mapped(tensors, [&](const Tensor& x) { return expand(x, shape); });
}

Tensor zip(Builder& b, const Tensors& tensors, const Formula& function) {
  const Tensors all = broadcast(b, tensors);
  return {all.at(0).shape(), function(mapped(all, [](const Tensor& x) { return x.element(); }))};
}

Tensor at_least(int64_t rank, const Tensor& x) {
  return x.rank() >= rank ? x : expand(x, joined(Shape(rank - x.rank(), 1), x.shape()));
}

Tensor along(const Tensor& vector, int64_t axis, int64_t rank) {
  return reshape(vector, with(Shape(rank, 1), axis, element_count(vector.shape())));
}

Tensor join_along(Builder& b, const Tensors& parts, int64_t axis) {
  // One kernel of hundreds of parts takes too long to compile, and has too many buffers for a GPU.
  constexpr int64_t kMostParts = 32;
  if (std::ssize(parts) > kMostParts) {
    Tensors groups;
    for (int64_t first = 0; first < std::ssize(parts); first += kMostParts) {
      const Tensors group = part(parts, first, std::min(first + kMostParts, std::ssize(parts)));
      groups.push_back(b.emit(Copy(), {join_along(b, group, axis)}));
    }
    return join_along(b, groups, axis);
  }
  // A guard cannot hold a reduction, so each part becomes a value first.
  return concat(
      mapped(parts,
             [&](const Tensor& x) -> Tensor {
               return b.emit(with_shape(b, x, with(parts[0].shape(), axis, x.size(axis))));
             }),
      axis);
}

Tensor stack(Builder& b, const Tensors& parts, int64_t axis) {
  return join_along(b, mapped(parts, [&](const Tensor& x) { return unsqueeze(x, axis); }), axis);
}

}  // namespace flambeau::aten
