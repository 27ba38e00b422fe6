// Tensors as formulas over their coordinates: the language in which operators are defined.
#pragma once

#include <functional>

#include "base/containers.h"
#include "expr/expr.h"

namespace flambeau {

using Shape = Exprs;
/// One position for each axis.
using Index = Exprs;

/// A range of consecutive positions.
struct Range {
  Expr first, count;
};

/// Calling a tensor inlines its formula, so composing definitions is what fuses them.
class Tensor {
 public:
  /// `element` is an expression in the variables `coordinates(shape)`.
  Tensor(Shape shape, Expr element) : shape_(std::move(shape)), element_(std::move(element)) {}

  const Shape& shape() const { return shape_; }
  const Expr& size(int64_t axis) const { return shape_.at(axis < 0 ? axis + rank() : axis); }
  int64_t rank() const { return std::ssize(shape_); }
  DType dtype() const { return element_.type(); }
  const Expr& element() const { return element_; }

  Expr operator()(const Index& index) const;

 private:
  Shape shape_;
  Expr element_;
};

using Tensors = std::vector<Tensor>;
using Formula = std::function<Expr(const Index&)>;

Index coordinates(const Shape& shape);
Tensor compute(const Shape& shape, const Formula& formula);
/// Combines `formula` over every index below `extents`.
Expr reduce_over(Combiner combiner, const Shape& extents, const Formula& formula);
/// Reduces over `axes`, as with keepdim=True. Any index along those axes gives the same element.
Tensor reduce(Combiner combiner, const Tensor& x, const Ints& axes);
/// Reduces every `length` consecutive elements along the last axis.
Tensor over_runs(Combiner combiner, const Tensor& x, int64_t length);
/// The mean of equal elements is exactly that element, which the norms rely on. Half types give
/// float32.
Tensor mean(const Tensor& x, const Ints& axes);
/// The mean in float64, before it is rounded.
Tensor wide_mean(const Tensor& x, const Ints& axes);
Tensor widen(const Tensor& x);

/// The contents of flat, row-major memory.
Tensor flat(const Expr& memory, const Shape& shape);
/// The contents of memory that takes one index for each axis.
Tensor indexed(const Expr& memory, const Shape& shape);

Shape extents_of(const Exprs& counters);
Expr element_count(const Shape& shape);
/// The row-major offset.
Expr flatten(const Index& index, const Shape& shape);
Index unflatten(const Expr& offset, const Shape& shape);
/// The index in `to` that has the same row-major offset as `index` has in `from`.
Index reshape_index(const Index& index, const Shape& from, const Shape& to);
/// A copy of `index`, with its entries at `axes` replaced by `values`.
Index with(Index index, const Ints& axes, const Index& values);

}  // namespace flambeau
