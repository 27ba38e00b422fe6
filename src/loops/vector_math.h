// Float32 functions as plain arithmetic, so that they vectorise.
#pragma once

#include "expr/expr.h"

namespace flambeau {

/// The formula for a call to float32 exp, log, tanh or erf; nothing for any other call. Each is
/// within 3 units in the last place, and keeps NaN, infinities, signed zero and subnormals.
/// So is expit, the sigmoid, but it gives zero for some subnormal results.
/// There is also one for ndtr, the normal distribution in GELU. It is within 2.5e-7 of the truth,
/// much as PyTorch's (1 + erf) / 2 is.
std::optional<Expr> inline_call(const Expr& call);

/// exp(x) for a softmax, where x is a score minus the highest score, and so is not positive.
Expr softmax_weight(const Expr& x);

}  // namespace flambeau
