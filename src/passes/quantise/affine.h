// Recognises a tensor that the program dequantises from 8-bit integers.
#pragma once

#include "graph/builder.h"
#include "passes/quantise/weights.h"

namespace flambeau {

/// (integers - zero) * scale. All three have the tensor's shape; `zero` is int32, and `scale`
/// float32.
struct Affine {
  Tensor integers, zero, scale;

  /// Matches `x` against that form, looking through the Map nodes in `b` that produce its operands.
  static std::optional<Affine> of(const Builder& b, const Tensor& x);

  /// How many consecutive elements of the last axis share a scale and a zero point: the whole axis,
  /// or a multiple of 16 that divides it. Zero if it is neither.
  int64_t run() const;
  /// Whether the scale and the zero point depend only on the first axis (per-channel or
  /// per-tensor).
  bool is_by_line() const;
};

/// `e`, with the maps that only move or repeat elements inlined.
Expr through_views(const Builder& b, const Expr& e);

/// Bounds on the elements of a tensor of integers, from the data of the constants that it views, or
/// from the clamp or the mask that makes it.
Interval bounds_of(const Builder& b, const Weights& weights, const Tensor& x);

/// `x - amount`, cast to `type`.
Tensor shifted(const Tensor& x, int64_t amount, DType type);

}  // namespace flambeau
