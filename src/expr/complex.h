// Complex arithmetic. Each operation is spelled out over the real and imaginary parts as it is
// built, so only loads stay complex, and passes/lower/complex.cc removes those.
#pragma once

#include <string_view>

#include "expr/expr.h"

namespace flambeau {

/// `make`, `call` and `reduce` forward to these if any operand is complex. Other operands may be
/// real.
Expr complex_operation(Kind kind, const Exprs& args);
Expr complex_call(std::string_view function, const Exprs& args);
Expr complex_reduction(Combiner combiner, const Exprs& counters, const Expr& body);

/// |z|^2. Also takes a real number.
Expr norm(const Expr& z);
inline Expr angle(const Expr& z) { return call("atan2", {imag(z), real(z)}); }
inline Expr times_minus_i(const Expr& z) { return complex(imag(z), -real(z)); }
Expr polar(const Expr& magnitude, const Expr& angle);

}  // namespace flambeau
