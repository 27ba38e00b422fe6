// Direct convolution over channels-last (NHWC) data, for filters that see few channels: depthwise
// ones, those of small groups, and those of an image's first layer.
#pragma once

#include "graph/ops/rules.h"

namespace flambeau {

/// (data [N, height, width, channels], panels of the filters) to [N, height, width, filters]. Each
/// filter is packed as [kernel height, channels of its group, kernel width].
struct DirectConv {
  enum Operand : uint8_t { kData, kWeight };
  /// The generator can fill its vectors with this many filters, which is half a panel.
  static constexpr int64_t kFewestLanes = 8;

  /// [filters, channels of a group, kernel height, kernel width]. The width is a constant.
  Shape weight;
  Ints strides, padding, dilations;

  static constexpr std::string_view name = "direct_conv";
  static auto fields() {
    return std::tuple{Field{"weight", &DirectConv::weight}, Field{"strides", &DirectConv::strides},
                      Field{"padding", &DirectConv::padding},
                      Field{"dilations", &DirectConv::dilations}};
  }
  bool operator==(const DirectConv&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  static Access access(int64_t operand) {
    return operand == kWeight ? Access::Stored : Access::Hot;
  }
  static bool writes_blocks(const Shape& result, int64_t depth, int64_t /*block*/) {
    return result.back().is(depth);
  }

  Shape result_shape(const Shape& data) const;
  /// [kernel height, channels of a group, kernel width]
  Shape taps() const { return picked(weight, {2, 1, 3}); }
  /// The weight of a filter at one of its taps.
  Expr factor(const Tensors& in, const Expr& filter, const Index& tap) const;
  /// The first of the channels that a filter sees.
  Expr first_channel(const Tensors& in, const Expr& filter) const;
};

void write_tiled(const DirectConv& op, const Tiling& tiling);

}  // namespace flambeau
