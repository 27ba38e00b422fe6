// Depthwise convolution over channels-last (NHWC) data.
#pragma once

#include "graph/ops/rules.h"

namespace flambeau {

/// (data [N, height, width, C], weight [down, across, C]): one filter for each channel, with the
/// channels last. The window's width is a constant. A weight of [down, across, group, C] is for
/// small groups, each with as many filters as channels.
struct DepthwiseConv {
  enum Operand : uint8_t { kData, kWeight };

  Ints strides, padding, dilations;

  static constexpr std::string_view name = "depthwise_conv";
  static auto fields() {
    return std::tuple{Field{"strides", &DepthwiseConv::strides},
                      Field{"padding", &DepthwiseConv::padding},
                      Field{"dilations", &DepthwiseConv::dilations}};
  }
  bool operator==(const DepthwiseConv&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  static bool writes_blocks(const Shape& result, int64_t depth, int64_t /*block*/) {
    return result.back().is(depth);
  }
  /// With an axis for the channels of a group.
  static Tensor grouped(const Tensor& weight);
  Shape result_shape(const Shape& data, const Shape& weight) const;
};

void write_tiled(const DepthwiseConv& op, const Tiling& tiling);

}  // namespace flambeau
