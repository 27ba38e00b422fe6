// The C library's functions as plain arithmetic, so that they vectorise and fuse.
#pragma once

#include "expr/expr.h"

namespace flambeau {

struct InlineCall {
  Expr value;
  /// Where this is false, such as for the sine of a huge angle, the C library must be called.
  Expr holds = true;
};

/// The formula for a call, in float32 or float64; nullopt for a special function that has none.
/// Each is within 4 ULP (6 for erfc), and keeps NaN, infinities, signed zero and subnormals, with
/// two exceptions. expit, the sigmoid, gives zero for some subnormal results. ndtr, the normal CDF
/// in GELU, has an absolute error of up to 2.5e-7 in float32, much as `(1 + erf) / 2` has in
/// PyTorch.
std::optional<InlineCall> inline_call(const Expr& call);

/// exp(x) for a softmax, where x is a score minus the highest score, and so is not positive.
Expr softmax_weight(const Expr& x);

}  // namespace flambeau
