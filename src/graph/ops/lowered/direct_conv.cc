#include "graph/ops/lowered/direct_conv.h"

#include "graph/ops/conv.h"
#include "graph/ops/lowered/encoding.h"
#include "loops/views.h"

namespace flambeau {

Shape DirectConv::result_shape(const Shape& data) const {
  const Shape planar =
      Conv{strides, padding, dilations}.result_shape(picked(data, {0, 3, 1, 2}), weight);
  return picked(planar, {0, 2, 3, 1});
}

Expr DirectConv::factor(const Tensors& in, const Expr& filter, const Index& tap) const {
  return widen(in[kWeight]({filter / kPanelWidth, flatten(tap, taps()), filter % kPanelWidth}));
}

Expr DirectConv::first_channel(const Tensors& in, const Expr& filter) const {
  const Expr groups = in[kData].size(3) / weight[1];
  return groups.is(1) ? 0 : filter / (weight[0] / groups) * weight[1];
}

TensorType DirectConv::infer(Operands& in) const {
  in.require_count(2, 2);
  const auto& [dtype, data] = in[kData];
  require(data.size() == 4 && weight.size() == 4 && weight[1].as_int() > 0 && weight[3].as_int(),
          "expected images, and groups and a window of fixed widths, got ", in[kData]);
  const Expr groups = data[3] / weight[1];
  require(groups * weight[1] == data[3] && weight[0] / groups * groups == weight[0],
          "expected whole groups, got ", in[kData], " and [", join(weight), "]");
  const Encoding panels{.packing = Packing::Panels};
  in.assume_type(kWeight, "weight", {dtype, panels.packed({weight[0], element_count(taps())})});
  Operands one_channel({{dtype, {1, 1, data[1], data[2]}}, {dtype, {1, 1, weight[2], weight[3]}}});
  return {Conv{strides, padding, dilations}.infer(one_channel).dtype, result_shape(data)};
}

Tensor DirectConv::define(const Tensors& in) const {
  const Tensor data = widen(in[kData]);
  return compute(result_shape(data.shape()), [&](const Index& i) {
    return reduce_over(Combiner::Sum, taps(), [&](const Index& tap) {
      const Index at =
          Conv{strides, padding, dilations}.padded_position(part(i, 1), without(tap, 1));
      const Expr channel = first_channel(in, i[3]) + tap[1];
      return read_or(data, {i[0], at[0] - padding[0], at[1] - padding[1], channel}, 0) *
             factor(in, i[3], tap);
    });
  });
}

}  // namespace flambeau
