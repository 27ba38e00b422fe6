#include "graph/ops/conv.h"

#include "loops/views.h"

namespace flambeau {

Shape Conv::result_shape(const Shape& data, const Shape& weight) const {
  Shape shape{data[0], weight[0]};
  for (size_t d = 0; d < strides.size(); ++d) {
    const Expr span = (weight[d + 2] - 1) * dilations[d] + 1;
    shape.push_back((data[d + 2] + 2 * padding[d] - span) / strides[d] + 1);
  }
  return shape;
}

Index Conv::padded_position(const Index& position, const Index& tap) const {
  return mapped(sequence(0, std::ssize(strides)),
                [&](int64_t d) { return position[d] * strides[d] + tap[d] * dilations[d]; });
}

TensorType Conv::infer(Operands& in) const {
  in.require_count(2, 3);
  const TensorType &data = in[kData], &weight = in[kWeight];
  require(data.rank() >= 2 && data.dtype != DType::Bool, "expected channels of numbers, got ",
          data);
  require(data.rank() == weight.rank(), "the weight ", weight, " does not fit the data ", data);
  for (const Ints& setting : {strides, padding, dilations}) {
    require(std::ssize(setting) == data.rank() - 2, "expected ", data.rank() - 2,
            " strides, paddings and dilations, got ", setting.size());
  }
  require(groups > 0 &&
              std::ranges::all_of(joined(strides, dilations), [](int64_t n) { return n > 0; }),
          "groups, strides and dilations must be positive");
  in.assume(eq(data.shape[1] % groups, 0) && eq(weight.shape[0] % groups, 0),
            "the channels are not divisible into ", groups, " groups");
  in.assume_type(kWeight, "weight", {data.dtype, with(weight.shape, 1, data.shape[1] / groups)});
  if (in.count() > kBias) in.assume_type(kBias, "bias", {data.dtype, {weight.shape[0]}});
  const Shape shape = result_shape(data.shape, weight.shape);
  for (const Expr& size : part(shape, 2)) {
    in.assume(size > 0, "the window is larger than the data ", data);
  }
  return {widened(data.dtype), shape};
}

Tensor Conv::define(const Tensors& in) const {
  const Tensor data = widen(in[kData]), weight = widen(in[kWeight]);
  return compute(result_shape(data.shape(), weight.shape()), [&](const Index& i) {
    const Expr first_channel = i[1] / (weight.size(0) / groups) * weight.size(1);
    const Expr sum = reduce_over(Combiner::Sum, part(weight.shape(), 1), [&](const Index& k) {
      Index at = padded_position(part(i, 2), part(k, 1));
      for (size_t d = 0; d < at.size(); ++d) at[d] = at[d] - padding[d];
      return read_or(data, joined({i[0], first_channel + k[0]}, at), 0) * weight(joined({i[1]}, k));
    });
    return in.size() > kBias ? sum + widen(in[kBias]({i[1]})) : sum;
  });
}

}  // namespace flambeau
