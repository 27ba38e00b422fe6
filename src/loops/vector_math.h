// Float32 functions as plain arithmetic, so that they vectorise.
#pragma once

#include "expr/expr.h"

namespace flambeau {

/// The formula for a call to float32 exp, log, tanh or erf; nothing for any other call. Each is
/// within 3 units in the last place, and keeps NaN, infinities, signed zero and subnormals.
std::optional<Expr> inline_call(const Expr& call);

}  // namespace flambeau
