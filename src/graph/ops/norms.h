// Softmax and the normalisations. Half types are widened, and rounded once at the end.
#pragma once

#include "graph/ops/rules.h"

namespace flambeau {

/// The operands of each normalisation.
struct Norm {
  enum Operand : uint8_t { kData, kScale, kShift };
};

struct Softmax {
  int64_t axis = 0;
  bool logarithm = false;

  static constexpr std::string_view name = "softmax";
  static auto fields() {
    return std::tuple{Field{"axis", &Softmax::axis}, Field{"logarithm", &Softmax::logarithm}};
  }
  bool operator==(const Softmax&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  OperandAxes operand_axes(int64_t along, int64_t /*rank*/) const {
    return along == axis ? OperandAxes() : OperandAxes{{0, along}};
  }
};

/// (data, [scale, [shift]]), the last two shaped like `axes`. Without centring it is RMS norm.
struct LayerNorm {
  Ints axes;
  double epsilon = 1e-5;
  bool centred = true;

  static constexpr std::string_view name = "layer_norm";
  static auto fields() {
    return std::tuple{Field{"axes", &LayerNorm::axes}, Field{"epsilon", &LayerNorm::epsilon},
                      Field{"centred", &LayerNorm::centred}};
  }
  bool operator==(const LayerNorm&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  OperandAxes operand_axes(int64_t axis, int64_t /*rank*/) const {
    return contains(axes, axis) ? OperandAxes() : OperandAxes{{Norm::kData, axis}};
  }
};

/// (data, [scale, [shift]]), the last two with one element for each channel. Normalises over
/// `axes` and the channels of one group.
struct GroupNorm {
  int64_t groups = 1;
  int64_t channel_axis = 1;
  Ints axes;
  double epsilon = 1e-5;

  static constexpr std::string_view name = "group_norm";
  static auto fields() {
    return std::tuple{Field{"groups", &GroupNorm::groups},
                      Field{"channel_axis", &GroupNorm::channel_axis},
                      Field{"axes", &GroupNorm::axes}, Field{"epsilon", &GroupNorm::epsilon}};
  }
  bool operator==(const GroupNorm&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
};

/// (data, scale, shift): batch norm with fixed statistics, along axis 1.
struct ChannelAffine {
  static constexpr std::string_view name = "channel_affine";
  static auto fields() { return std::tuple{}; }
  bool operator==(const ChannelAffine&) const = default;

  static TensorType infer(Operands& in);
  static Tensor define(const Tensors& in);
};

/// Applies whichever of the scale and shift are among the operands, and rounds to the data's type.
Tensor apply_affine(const Tensor& normal, const Tensors& in, const Ints& axes);

}  // namespace flambeau
