// Formulas that rearrange elements or apply a scalar function. Callers check the arguments.
#pragma once

#include "loops/tensor.h"

namespace flambeau {

Tensor full(const Shape& shape, const Expr& value);
/// Each element is its own row-major offset, as int64.
Tensor iota(const Shape& shape);
Tensor cast(DType dtype, const Tensor& x);
Tensor transform(const Tensor& x, const std::function<Expr(const Expr&)>& function);

/// As torch.view_as_real and torch.view_as_complex.
Tensor as_real(const Tensor& z);
Tensor as_complex(const Tensor& pairs);

Tensor reshape(const Tensor& x, const Shape& shape);
/// Axis `i` of the result is axis `order[i]` of `x`.
Tensor permute(const Tensor& x, const Ints& order);
Tensor transpose(const Tensor& x, int64_t first, int64_t second);
Tensor move_axis(const Tensor& x, int64_t from, int64_t to);
/// Adds leading axes, and repeats those of size one.
Tensor expand(const Tensor& x, const Shape& shape);
Tensor unsqueeze(const Tensor& x, int64_t axis);
/// Drops `axes`, keeping the first position along each.
Tensor squeeze(const Tensor& x, const Ints& axes);
Tensor slice(const Tensor& x, int64_t axis, const Expr& start, const Expr& length,
             const Expr& step = 1);
/// Drops `axis`, keeping one position along it.
Tensor pick(const Tensor& x, int64_t axis, const Expr& position);
Tensor flip(const Tensor& x, const Ints& axes);
/// Negative amounts crop.
Tensor pad(const Tensor& x, const Exprs& before, const Exprs& after, const Expr& fill);
/// Adds zeros at the end of an axis, by default the last, until its size is a multiple of `count`.
Tensor padded_to_multiple(const Tensor& x, int64_t count, int64_t axis = -1);
Tensor concat(const Tensors& parts, int64_t axis);

/// `x(index)` where the index is inside `x`, and `fill` elsewhere.
Expr read_or(const Tensor& x, const Index& index, const Expr& fill);
/// Reads `x` with the index clamped into bounds. It is for indices that come from data: those are
/// checked separately, and clamping keeps the read safe whatever their values.
Expr read_clamped(const Tensor& x, const Index& index);

}  // namespace flambeau
