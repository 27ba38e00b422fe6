// Scalar formulas that several converter files share.
#pragma once

#include <cmath>

#include "expr/complex.h"

namespace flambeau::aten {

inline Expr square(const Expr& x) { return x * x; }
inline Expr sigmoid(const Expr& x) { return call("expit", {x}); }
inline Expr tanh(const Expr& x) { return call("tanh", {x}); }
inline Expr log1p(const Expr& x) { return call("log1p", {x}); }
inline Expr expm1(const Expr& x) { return call("expm1", {x}); }
inline Expr relu(const Expr& x) { return select(x < 0, 0, x); }
inline Expr log_sigmoid(const Expr& x) { return min(x, 0) - log1p(exp(-abs(x))); }
inline Expr is_inf(const Expr& x) {
  if (is_complex(x.type())) return is_inf(real(x)) || is_inf(imag(x));
  return is_float(x.type()) ? eq(abs(x), INFINITY) : false;
}
inline Expr sign_of(const Expr& x) {
  if (is_complex(x.type())) return select(eq(x, 0), 0, x / abs(x));
  return cast(x.type(), x > 0) - cast(x.type(), x < 0);
}
inline Expr is_nonzero(const Expr& x) { return cast(DType::Bool, x); }
/// x * log(y), which is zero wherever x is.
inline Expr xlogy(const Expr& x, const Expr& y) {
  return select(eq(x, 0) && !is_nan(y), 0, x * log(y));
}

inline Expr sign_bit(const Expr& x) {
  return (is_float(x.type()) ? bitcast(x.type() == DType::F64 ? DType::I64 : DType::I32, x) : x) <
         0;
}

inline Expr copy_sign(const Expr& magnitude, const Expr& x) {
  return select(sign_bit(x), -abs(magnitude), abs(magnitude));
}

/// `x` to a constant power. It avoids calling `pow` where there is a cheaper way.
inline Expr power(const Expr& x, double exponent) {
  if (exponent == 0) return cast(x.type(), 1);
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (exponent == 0.5) return sqrt(x);
  if (exponent == -0.5 || exponent == -1 || exponent == -2) return 1 / power(x, -exponent);
  return call("pow", {x, exponent});
}

}  // namespace flambeau::aten
