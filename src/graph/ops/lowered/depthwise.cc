#include "graph/ops/lowered/depthwise.h"

#include "graph/ops/conv.h"
#include "loops/views.h"

namespace flambeau {

Shape DepthwiseConv::result_shape(const Shape& data, const Shape& weight) const {
  const Shape planar = Conv{strides, padding, dilations}.result_shape(
      picked(data, {0, 3, 1, 2}), {data[3], data[3], weight[0], weight[1]});
  return picked(planar, {0, 2, 3, 1});
}

Tensor DepthwiseConv::grouped(const Tensor& weight) {
  return weight.rank() == 4 ? weight : unsqueeze(weight, 2);
}

TensorType DepthwiseConv::infer(Operands& in) const {
  in.require_count(2, 2);
  const Shape &data = in[kData].shape, &weight = in[kWeight].shape;
  const int64_t last = in[kWeight].rank() - 1;
  require(data.size() == 4 && (last == 2 || last == 3) && weight[1].as_int(),
          "expected images and a window of fixed width, got ", join(in.types()));
  require(last == 2 || (weight[2].as_int() > 0 && (data[3] % weight[2]).is(0)),
          "expected whole groups of a fixed size, got ", join(in.types()));
  in.assume_type(kWeight, "weight", {in[kData].dtype, with(weight, last, data[3])});
  Operands one_channel({{in[kData].dtype, {1, 1, data[1], data[2]}},
                        {in[kData].dtype, {1, 1, weight[0], weight[1]}}});
  return {Conv{strides, padding, dilations}.infer(one_channel).dtype, result_shape(data, weight)};
}

Tensor DepthwiseConv::define(const Tensors& in) const {
  const Tensor data = widen(in[kData]), weight = grouped(widen(in[kWeight]));
  return compute(result_shape(data.shape(), weight.shape()), [&](const Index& i) {
    return reduce_over(Combiner::Sum, part(weight.shape(), 0, 3), [&](const Index& tap) {
      const Index at = Conv{strides, padding, dilations}.padded_position(part(i, 1), tap);
      const Expr channel = i[3] / weight.size(2) * weight.size(2) + tap[2];
      return read_or(data, {i[0], at[0] - padding[0], at[1] - padding[1], channel}, 0) *
             weight(joined(tap, {i[3]}));
    });
  });
}

}  // namespace flambeau
