// How a target multiplies matrices.
#pragma once

#include "graph/builder.h"

namespace flambeau {

/// With fewer columns, most of a tile would be padding, and a plain reduction is faster.
inline constexpr int64_t kFewestColumns = 3;

struct Multiplier {
  bool for_gpu;
  Compute compute;

  /// An operand as `multiply` takes it, where `axis` is its depth. For a CPU, that may halve the
  /// depth: each element in its first half is joined to its like in the second.
  Tensor narrow(const Tensor& x, int64_t axis) const;
  Value multiply(Builder& b, const Tensor& left, const Tensor& right, bool transposed) const;
};

}  // namespace flambeau
