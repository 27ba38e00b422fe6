#include "graph/ops/norms.h"

#include "loops/views.h"

namespace flambeau {
namespace {

/// Two passes, since E[x^2] - E[x]^2 cancels when the mean is large.
Tensor standardise(const Tensor& x, const Ints& axes, double epsilon, bool centred) {
  const Tensor centre = mean(x, axes);
  const Tensor offset =
      centred ? compute(x.shape(), [&](const Index& i) { return x(i) - centre(i); }) : x;
  const Tensor squares =
      reduce(Combiner::Sum, transform(offset, [](const Expr& d) { return d * d; }), axes);
  const Expr count = cast(x.dtype(), element_count(picked(x.shape(), axes)));
  return compute(x.shape(), [&](const Index& i) {
    return offset(i) * (1 / sqrt(squares(i) / count + epsilon));
  });
}

void check_affine(Operands& in, const Ints& axes) {
  const TensorType expected{in[Norm::kData].dtype, picked(in[Norm::kData].shape, axes)};
  if (in.count() > Norm::kScale) in.assume_type(Norm::kScale, "scale", expected);
  if (in.count() > Norm::kShift) in.assume_type(Norm::kShift, "shift", expected);
}

}  // namespace

Tensor apply_affine(const Tensor& normal, const Tensors& in, const Ints& axes) {
  return compute(normal.shape(), [&](const Index& i) {
    Expr y = normal(i);
    if (in.size() > Norm::kScale) y = y * widen(in[Norm::kScale](picked(i, axes)));
    if (in.size() > Norm::kShift) y = y + widen(in[Norm::kShift](picked(i, axes)));
    return cast(in[Norm::kData].dtype(), y);
  });
}

TensorType Softmax::infer(Operands& in) const {
  in.require_count(1, 1);
  require_floating(in[0]);
  require_axes(in[0], {axis});
  return in[0];
}

Tensor Softmax::define(const Tensors& in) const {
  const Tensor x = widen(in[0]);
  // The maximum cancels in the quotient; subtracting it keeps exp from overflowing.
  const Tensor maximum = reduce(Combiner::Max, x, {axis});
  const Tensor shifted = compute(x.shape(), [&](const Index& i) { return x(i) - maximum(i); });
  const Tensor total =
      reduce(Combiner::Sum, transform(shifted, [](const Expr& s) { return exp(s); }), {axis});
  return compute(x.shape(), [&](const Index& i) {
    return cast(in[0].dtype(),
                logarithm ? shifted(i) - log(total(i)) : exp(shifted(i)) * (1 / total(i)));
  });
}

TensorType LayerNorm::infer(Operands& in) const {
  in.require_count(1, 3);
  require_floating(in[Norm::kData]);
  require_axes(in[Norm::kData], axes);
  check_affine(in, axes);
  return in[Norm::kData];
}

Tensor LayerNorm::define(const Tensors& in) const {
  return apply_affine(standardise(widen(in[Norm::kData]), axes, epsilon, centred), in, axes);
}

TensorType GroupNorm::infer(Operands& in) const {
  in.require_count(1, 3);
  require_floating(in[Norm::kData]);
  require_axes(in[Norm::kData], joined({channel_axis}, axes));
  require(groups > 0, "expected at least one group, got ", groups);
  const Expr& channels = in[Norm::kData].shape[channel_axis];
  in.assume(eq(channels % groups, 0), channels, " channels are not divisible into ", groups,
            " groups");
  check_affine(in, {channel_axis});
  return in[Norm::kData];
}

Tensor GroupNorm::define(const Tensors& in) const {
  const Shape& shape = in[Norm::kData].shape();
  const Shape grouped =
      inserted(with(shape, channel_axis, shape[channel_axis] / groups), channel_axis, groups);
  Ints over = mapped(joined({channel_axis}, axes),
                     [&](int64_t axis) { return axis >= channel_axis ? axis + 1 : axis; });
  std::ranges::sort(over);
  const Tensor normal = standardise(reshape(widen(in[Norm::kData]), grouped), over, epsilon, true);
  return apply_affine(reshape(normal, shape), in, {channel_axis});
}

TensorType ChannelAffine::infer(Operands& in) {
  in.require_count(3, 3);
  require_floating(in[Norm::kData]);
  require_axes(in[Norm::kData], {1});
  check_affine(in, {1});
  return in[Norm::kData];
}

Tensor ChannelAffine::define(const Tensors& in) {
  return apply_affine(widen(in[Norm::kData]), in, {1});
}

}  // namespace flambeau
