#include "graph/ops/lowered/depthwise.h"

#include "graph/ops/conv.h"
#include "loops/views.h"

namespace flambeau {

Shape DepthwiseConv::result_shape(const Shape& data, const Shape& weight) const {
  const Shape planar = Conv{strides, padding, dilations}.result_shape(picked(data, {0, 3, 1, 2}),
                                                                      picked(weight, {2, 2, 0, 1}));
  return picked(planar, {0, 2, 3, 1});
}

TensorType DepthwiseConv::infer(Operands& in) const {
  in.require_count(2, 2);
  require(in[kData].rank() == 4 && in[kWeight].rank() == 3 && in[kWeight].shape[1].as_int(),
          "expected images and a window of fixed width, got ", join(in.types()));
  in.assume_type(kWeight, "weight",
                 {in[kData].dtype, with(in[kWeight].shape, 2, in[kData].shape[3])});
  const Shape &data = in[kData].shape, &weight = in[kWeight].shape;
  Operands one_channel({{in[kData].dtype, {1, 1, data[1], data[2]}},
                        {in[kData].dtype, {1, 1, weight[0], weight[1]}}});
  return {Conv{strides, padding, dilations}.infer(one_channel).dtype, result_shape(data, weight)};
}

Tensor DepthwiseConv::define(const Tensors& in) const {
  const Tensor data = widen(in[kData]), weight = widen(in[kWeight]);
  return compute(result_shape(data.shape(), weight.shape()), [&](const Index& i) {
    return reduce_over(Combiner::Sum, part(weight.shape(), 0, 2), [&](const Index& tap) {
      const Index at = Conv{strides, padding, dilations}.padded_position(part(i, 1), tap);
      return read_or(data, {i[0], at[0] - padding[0], at[1] - padding[1], i[3]}, 0) *
             weight({tap[0], tap[1], i[3]});
    });
  });
}

}  // namespace flambeau
