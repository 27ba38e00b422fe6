// Chooses how a convolution is computed.
#pragma once

#include "graph/builder.h"

namespace flambeau {

/// With fewer columns, most of a panel would be padding, and a plain reduction is faster.
inline constexpr int64_t kFewestColumns = 3;

Value packed_matmul(Builder& b, const Tensor& left, const Tensor& right, bool transposed);

/// The convolution, over channels-last data. Weights that are constant may take a form that would
/// cost too much to make on each call.
Value lower_convolution(Builder& b, const Conv& conv, const Values& in, bool has_constant_weight);

}  // namespace flambeau
