#include "frontend/aten/support/shapes.h"

#include "expr/traverse.h"

namespace flambeau::aten {
namespace {

void assume_equal(Builder& b, const Expr& ours, const Expr& theirs, const Expr& unless = false) {
  b.assume(unless || eq(ours, theirs), "expected two sizes to match", {ours, theirs}, "{} and {}");
}

/// Whether `size` may be a 1 that broadcasts to `target`. Not if a symbolic size equals the target
/// in the example, since the export is then only valid while they are equal.
bool may_stretch(const Expr& size, const Expr& target) {
  return !refuted(eq(size, 1)) && (size.is(1) || guess(size) != guess(target));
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
      const bool is_fixed = ours->as_int() && !ours->is(1);
      if (ours->is(1) ||
          (!is_fixed && !size.is(1) && (size.as_int() || guess(size) > guess(*ours)))) {
        *ours = size;
      }
      ++ours;
    }
  }
  for (const Shape& shape : shapes) broadcast_to(b, full(shape, false), result);
  return result;
}

Tensor broadcast_to(Builder& b, const Tensor& x, const Shape& shape) {
  require(x.rank() <= std::ssize(shape), "cannot broadcast rank ", x.rank(), " to rank ",
          shape.size());
  return compute(shape, [&](const Index& i) {
    return x(mapped(sequence(-x.rank(), 0), [&](int64_t axis) {
      const Expr &size = x.size(axis), &target = shape.end()[axis];
      const Expr stretches = may_stretch(size, target) && eq(size, 1);
      assume_equal(b, size, target, stretches);
      return select(stretches, 0, i.end()[axis]);
    }));
  });
}

Tensors broadcast(Builder& b, const Tensors& tensors) {
  const Shape shape =
      broadcast_shape(b, mapped(tensors, [](const Tensor& x) { return x.shape(); }));
  return mapped(tensors, [&](const Tensor& x) { return broadcast_to(b, x, shape); });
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
