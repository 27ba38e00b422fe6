// Recognises a tensor that is made from bytes, as dequantising makes one.
#pragma once

#include "graph/builder.h"
#include "passes/quantise/weights.h"

namespace flambeau {

/// (integers - zero) * scale. All three have the tensor's shape; `zero` is int32, and `scale`
/// float32.
struct Affine {
  Tensor integers, zero, scale;

  /// It looks through the maps that `b` has for the tensor's operands.
  static std::optional<Affine> of(const Builder& b, const Tensor& x);

  /// The longest run along the last axis that shares a scale and a zero point: the whole axis, a
  /// multiple of 16 that divides it, or else zero.
  int64_t run() const;
  /// Whether they depend on the first axis alone.
  bool is_by_line() const;
};

/// Bounds on the elements of a tensor of integers, from the data of the constants that it views, or
/// from the clamp that makes it.
Interval bounds_of(const Builder& b, const Weights& weights, const Tensor& x);

/// `x` less `amount`, as `type`.
Tensor shifted(const Tensor& x, int64_t amount, DType type);

}  // namespace flambeau
