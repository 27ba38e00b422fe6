// The formulas that loops/vector_math.cc lists.
#pragma once

#include "loops/vector_math.h"

namespace flambeau::maths {

// exponentials.cc
InlineCall exp(const Expr& x);
InlineCall exp2(const Expr& x);
InlineCall expm1(const Expr& x);
InlineCall expit(const Expr& x);
InlineCall sinh(const Expr& x);
InlineCall cosh(const Expr& x);
InlineCall tanh(const Expr& x);
InlineCall erf(const Expr& x);
InlineCall erfc(const Expr& x);
InlineCall ndtr(const Expr& x);

// logarithms.cc
InlineCall log(const Expr& x);
InlineCall log2(const Expr& x);
InlineCall log10(const Expr& x);
InlineCall log1p(const Expr& x);
InlineCall asinh(const Expr& x);
InlineCall acosh(const Expr& x);
InlineCall atanh(const Expr& x);
InlineCall lgamma(const Expr& x);
InlineCall polygamma(const Expr& order, const Expr& x);
InlineCall logb(const Expr& x);
InlineCall erfinv(const Expr& x);
InlineCall pow(const Expr& x, const Expr& y);

// angles.cc
InlineCall sin(const Expr& x);
InlineCall cos(const Expr& x);
InlineCall tan(const Expr& x);
InlineCall asin(const Expr& x);
InlineCall acos(const Expr& x);
InlineCall atan(const Expr& x);
InlineCall atan2(const Expr& y, const Expr& x);
InlineCall hypot(const Expr& x, const Expr& y);
InlineCall fmod(const Expr& x, const Expr& y);

/// For float32 with |x| < 87, where the result is a normal number.
Expr moderate_exp(const Expr& x);
/// `x` times two to the power of an integer, which may make it subnormal or infinite.
Expr scaled(const Expr& x, const Expr& exponent);
/// (exp(r) - 1 - r) / r^2, for |r| up to half of ln 2.
Expr exp_tail(const Expr& r);

/// ln 2 as high + low. The high part has few enough bits that its product with an exponent is
/// exact.
double ln2_high(const Expr& like);
double ln2_low(const Expr& like);

}  // namespace flambeau::maths
