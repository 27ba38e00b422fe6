// Float8 is only a storage type. Its conversions are formulas over its bits, so back ends need no
// support for it.
#pragma once

#include "expr/expr.h"

namespace flambeau {

/// To float32.
Expr decode_float8(const Expr& x);
/// From float32. Ties go to even.
Expr encode_float8(DType type, const Expr& x);

}  // namespace flambeau
