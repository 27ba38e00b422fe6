// Convolution. Half operands give a float32 result.
#pragma once

#include "graph/ops/rules.h"

namespace flambeau {

/// (data [N, C, space...], weight [O, C / groups, window...], [bias [O]]), padded with zeros.
struct Conv {
  enum Operand : uint8_t { kData, kWeight, kBias };

  Ints strides, padding, dilations;
  int64_t groups = 1;

  static constexpr std::string_view name = "conv";
  static auto fields() {
    return std::tuple{Field{"strides", &Conv::strides}, Field{"padding", &Conv::padding},
                      Field{"dilations", &Conv::dilations}, Field{"groups", &Conv::groups}};
  }
  bool operator==(const Conv&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  Shape result_shape(const Shape& data, const Shape& weight) const;
  /// The position in the padded data that filter tap `tap` reads for output `position`.
  Index padded_position(const Index& position, const Index& tap) const;
};

}  // namespace flambeau
