// log, and the functions that are made from it.
#include <cmath>
#include <numbers>

#include "loops/maths/functions.h"
#include "loops/maths/support.h"

namespace flambeau::maths {
namespace {

/// x = (1 + f) * 2^n, with 1 + f between the square roots of 1/2 and 2. For a positive x.
struct Split {
  explicit Split(const Expr& x) {
    const int width = mantissa_bits(x);
    const Expr subnormal = x < by_type(x, 0x1p-126, 0x1p-1022);
    const Expr bits = bits_of(select(subnormal, x * std::ldexp(1, width), x));
    const Expr exponent = (bits - by_type<int64_t>(x, 0x3F3504F3, 0x3FE6A09E667F3BCD)) >> width;
    f = bitcast(x.type(), bits - (exponent << width)) - 1;
    n = cast(x.type(), cast(DType::I32, select(subnormal, exponent - width, exponent)));
  }

  /// log(1 + f) - f + `small`. That logarithm is 2 atanh(f / (2 + f)).
  Expr excess(const Expr& small) const {
    if (f.type() == DType::F32) {
      const Expr fit =
          horner(f, {-0.499999883, 0.333333256, -0.250015833, 0.200019766, -0.166090777,
                     0.141817788, -0.13242976, 0.129046905, -0.0762210897});
      return fma(f * f, fit, small);
    }
    const Expr s = f / (2 + f), z = s * s;
    return fma(s, fma(z, series(z, 0, 10, [](int k) { return 2.0 / (2 * k + 3); }), -f), small);
  }

  Expr f, n;
};

Expr or_special(const Expr& finite, const Expr& x) {
  return select(x > 0 && x < INFINITY, finite, select(eq(x, 0), -INFINITY, select(x < 0, NAN, x)));
}

/// A double-word number, high + low, with twice the precision of its type. It makes a power or a
/// logarithm exact when the true result is representable, such as log10(1000).
struct Pair {
  Expr high, low;

  static Pair of(const Expr& like, double high, double low) {
    const Expr first = cast(like.type(), high);
    return {first, cast(like.type(), high - first.as_real().value_or(0) + low)};
  }
  Expr rounded() const { return high + low; }
  /// The left operand must be the larger in magnitude, or zero.
  Pair operator+(const Pair& b) const {
    const Expr sum = high + b.high;
    return {sum, high - sum + b.high + (low + b.low)};
  }
  Pair operator*(const Pair& b) const {
    const Expr product = high * b.high;
    return {product, fma(high, b.low, fma(low, b.high, fma(high, b.high, -product)))};
  }
};

Pair precise_log(const Expr& x) {
  const Split parts(x);
  const Expr &f = parts.f, divisor = 2 + f, inverse = 1 / divisor, s = f * inverse;
  const Pair ratio{s, fma(-s, 2 - divisor + f, fma(-s, divisor, f)) * inverse};
  const Pair z = ratio * ratio;
  const Expr rest = z.high * series(z.high, 5, 10, [](int k) { return 2.0 / (2 * k + 5); });
  const Pair zero = Pair::of(x, 0, 0), third = Pair::of(x, 2.0 / 3, 0x1.5555555555555p-55);
  const Pair whole = Pair{parts.n * ln2_high(x), zero.low} + Pair{parts.n * ln2_low(x), zero.low};
  return whole + ratio * (Pair::of(x, 2, 0) + z * (third + Pair{rest, zero.low}));
}

Expr precise_exp(const Pair& x) {
  const Expr& like = x.high;
  const Expr inside = clamp(like, by_type(like, -105, -747), by_type(like, 90, 711));
  const Nearest n(inside, std::numbers::log2e);
  const Expr first = fma(n.real, -ln2_high(like), inside);
  const Expr second = fma(n.real, -ln2_low(like), select(eq(inside, like), x.low, 0));
  const Expr r = first + second, lost = first - r + second;
  const Expr tail = series(r, 6, 12, [](int k) { return 1 / factorial(k + 2); });
  const Expr sum = 1 + r;
  return scaled(sum + (1 - sum + r + fma(r * r, tail, lost * sum)), n.integer);
}

}  // namespace

InlineCall log(const Expr& x) {
  const Split parts(x);
  return {or_special(fma(parts.n, ln2_high(x), parts.excess(parts.n * ln2_low(x)) + parts.f), x)};
}

InlineCall log2(const Expr& x) {
  const Split parts(x);
  const Expr natural = parts.excess(cast(x.type(), 0)) + parts.f;
  return {or_special(fma(natural, std::numbers::log2e, parts.n), x)};
}

InlineCall log10(const Expr& x) {
  const Pair factor = Pair::of(x, std::numbers::log10e, 0x1.95355baaafad3p-57);
  return {or_special((precise_log(x) * factor).rounded(), x)};
}

// The second term makes up for the rounding of 1 + x.
InlineCall log1p(const Expr& x) {
  const Expr u = 1 + x;
  const Expr lost = select(u > 0 && u < INFINITY, (x - (u - 1)) / u, 0);
  return {select(eq(x, 0), x, maths::log(u).value + lost)};
}

InlineCall asinh(const Expr& x) {
  const Expr a = abs(x), above_one = a + a * a / (1 + sqrt(fma(a, a, 1)));
  return {with_sign_of(log1p(above_one).value, x), a < 0x1p60};
}

InlineCall acosh(const Expr& x) {
  const Expr t = x - 1;
  return {select(t < 0, NAN, log1p(t + sqrt(fma(t, t, 2 * t))).value), x < 0x1p60};
}

InlineCall atanh(const Expr& x) {
  const Expr a = abs(x);
  return {with_sign_of(0.5 * log1p(2 * a / (1 - a)).value, x)};
}

// Stirling's series in float64, with the argument shifted up until the series is accurate, and the
// reflection formula for negative x. This is not accurate enough near the zeros of lgamma, or for
// float64 results, so those call the library.
InlineCall lgamma(const Expr& x) {
  using std::numbers::pi;
  constexpr int kShift = 7;
  if (x.type() == DType::F64) return {x, false};
  const Expr given = cast(DType::F64, x), wide = select(x < 0, 1 - given, given);
  const Expr far = wide + kShift, inverse = 1 / far;
  Expr product = wide;
  for (int k = 1; k < kShift; ++k) product = product * (wide + k);
  const Expr tail =
      horner(inverse * inverse, {1.0 / 12, -1.0 / 360, 1.0 / 1260, -1.0 / 1680, 1.0 / 1188});
  const Expr stirling =
      (far - 0.5) * maths::log(far).value - far + fma(tail, inverse, std::log(2 * pi) / 2);
  const Expr sine = abs(sin((given - round(given)) * pi).value);
  const Expr excess = stirling - maths::log(select(x < 0, product * pi / sine, product)).value;
  const Expr value = cast(DType::F32, select(x < 0, -excess, excess)),
             is_zero = eq(x, 1) || eq(x, 2);
  return {select(is_zero, 0, value), abs(x) < INFINITY && (is_zero || abs(value) > 1e-4)};
}

// For a positive x, the sum of (x + k)^-s over k = 0, 1, ..., where s is the order plus one. A few
// terms are added up in float64, and the Euler-Maclaurin formula gives the rest. The trigamma
// function of a negative x is reflected. The library takes the other cases.
InlineCall polygamma(const Expr& order, const Expr& x) {
  using std::numbers::pi;
  constexpr int kShift = 10, kHighestOrder = 6;
  const double wanted = order.as_real().value_or(0);
  if (x.type() == DType::F64 || wanted < 1 || wanted > kHighestOrder) return {x, false};
  const int s = static_cast<int>(wanted) + 1;
  const auto power = [&](const Expr& base) {
    Expr product = base;
    for (int k = 1; k < s; ++k) product = product * base;
    return product;
  };
  const Expr given = cast(DType::F64, x), reflects = s == 2 ? x < 0 : Expr(false);
  const Expr wide = select(reflects, 1 - given, given);
  // The terms are added as one fraction, since a division is slow.
  Expr above = cast(DType::F64, 1), below = power(wide);
  for (int k = 1; k < kShift; ++k) {
    const Expr next = power(wide + k);
    above = fma(above, next, below);
    below = below * next;
  }
  const Expr far = wide + kShift, inverse = 1 / far;
  std::vector<double> tail{1.0 / 12, -1.0 / 720, 1.0 / 30240, -1.0 / 1209600, 1.0 / 47900160};
  for (int k = 0; double& c : tail) c *= factorial(s + 2 * k++) / factorial(s - 1);
  const Expr rest = fma(horner(inverse * inverse, tail), inverse, far * (1.0 / (s - 1)) + 0.5);
  Expr sum = fma(rest, power(inverse), above / below);
  if (s == 2) {
    const Expr sine = sin((given - round(given)) * pi).value;
    sum = select(reflects, pi * pi / (sine * sine) - sum, sum);
  }
  return {cast(DType::F32, sum * (alternating(s) * factorial(s - 1))),
          abs(x) < 1e4 && (x > 0 || (reflects && ne(x, round(x))))};
}

InlineCall logb(const Expr& x) {
  const Split parts(abs(x));
  return {or_special(select(parts.f < 0, parts.n - 1, parts.n), abs(x))};
}

// erfinv(x) / x is a smooth function of log(1 - x^2). The polynomials are Chebyshev fits to it.
InlineCall erfinv(const Expr& x) {
  if (x.type() == DType::F64) return {x, false};
  const Expr w = -maths::log(fma(-x, x, 1)).value;
  const Expr middle = horner(
      w - 2.5, {1.50140936, 0.246640279, -0.00417739288, -0.00125272639, 0.000218349386,
                -4.97241969e-06, -3.46398527e-06, 4.68131348e-07, 2.33359672e-08, -8.93192597e-09});
  const Expr tail = horner(sqrt(w) - 3, {2.83297679, 1.00167507, 0.00944574382, -0.00763913903,
                                         0.00568267852, -0.00358781577, 0.00149722251,
                                         -7.60479017e-05, -0.000319926673, 0.000129241755});
  return {x * select(w < 5, middle, select(w < INFINITY, tail, w))};
}

InlineCall pow(const Expr& x, const Expr& y) {
  const Expr a = abs(x);
  const Expr size = select(eq(a, 0), 0, precise_exp(precise_log(a) * Pair{y, cast(y.type(), 0)}));
  const Expr is_whole = eq(round(y), y), is_odd = is_whole && ne(round(y * 0.5), y * 0.5);
  return {select(x < 0 && !is_whole, NAN, select(is_odd, with_sign_of(size, x), size)),
          a < INFINITY && abs(y) < 0x1p100 && (a > 0 || y > 0)};
}

}  // namespace flambeau::maths
