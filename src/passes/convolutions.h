// Chooses how a convolution is computed.
#pragma once

#include "graph/builder.h"

namespace flambeau {

/// With fewer columns, most of a panel would be padding, and a plain reduction is faster.
inline constexpr int64_t kFewestColumns = 3;

Value packed_matmul(Builder& b, const Tensor& left, const Tensor& right, bool transposed,
                    bool paired = false);

/// Rounds to bfloat16, and joins each element in the first half of `axis` to its like in the
/// second.
Tensor in_pairs(const Tensor& x, int64_t axis);

struct ConvolutionTraits {
  /// If so, it may take a form that would cost too much to make on each call.
  bool has_constant_weight;
  bool may_pair;
};

/// The convolution, over channels-last data.
Value lower_convolution(Builder& b, const Conv& conv, const Values& in, ConvolutionTraits traits);

}  // namespace flambeau
