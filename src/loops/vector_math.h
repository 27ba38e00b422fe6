// The C library's functions as plain arithmetic, so that they vectorise and fuse.
#pragma once

#include "expr/expr.h"

namespace flambeau {

struct InlineCall {
  Expr value;
  /// Where this fails, as for the sine of a huge angle, the library must be called.
  Expr holds = true;
};

/// The formula for a call, in float32 or float64; nothing for a special function that has none.
/// Each is within 4 units in the last place, or 6 for erfc, and keeps NaN, infinities, signed zero
/// and subnormals. But expit, the sigmoid, gives zero for some subnormal results. And ndtr, the
/// normal distribution in GELU, is in float32 only within 2.5e-7 of the truth, much as PyTorch's
/// (1 + erf) / 2 is.
std::optional<InlineCall> inline_call(const Expr& call);

/// exp(x) for a softmax, where x is a score minus the highest score, and so is not positive.
Expr softmax_weight(const Expr& x);

}  // namespace flambeau
