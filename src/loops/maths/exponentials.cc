// exp, and the functions that are made from it. Listed coefficients are minimax or Chebyshev fits.
#include <cmath>
#include <numbers>

#include "loops/maths/functions.h"
#include "loops/maths/support.h"

namespace flambeau::maths {
namespace {

using namespace std::numbers;

/// x = n ln 2 + rest
struct InPowersOfTwo {
  explicit InPowersOfTwo(const Expr& x)
      : n(x, log2e), rest(fma(n.real, -ln2_low(x), fma(n.real, -ln2_high(x), x))) {}

  Nearest n;
  Expr rest;
};

Expr small_exp(const Expr& r) { return fma(fma(exp_tail(r), r, 1), r, 1); }

/// erfc(a) exp(a^2), for a >= 0. Times 1 + 2a it is nearly constant.
Expr scaled_erfc(const Expr& a) {
  const std::vector<double> single{1.23751264,     -0.140240541, 0.00358465618, 0.0822736239,
                                   -0.108790244,   0.0923556231, -0.0587512244, 0.0280404699,
                                   -0.00987156881, 0.0023743579, 0.00111927414};
  const std::vector<double> twice{
      1.2375126308378275,     -0.14024059858554702,   0.0035854154854629778,
      0.08227673849015162,    -0.10880393014166209,   0.09230432116019562,
      -0.05869339859167792,   0.028362277421112272,   -0.009746579533168665,
      0.001755625841853901,   0.0002937134874921232,  -0.00029015407587945126,
      5.1649898338008555e-05, 2.2384470807425704e-05, -1.1446447846809932e-05,
      -9.748303206442844e-07, 1.7558326470419151e-06, -5.386613083436983e-08,
      -2.631900847644228e-07, 1.831277305119643e-08,  4.09664391519985e-08,
      1.8578489022278173e-10, -5.078022763403985e-09, -9.990569607064294e-10};
  return horner((a - 3.75) / (a + 3.75), by_type(a, single, twice)) / fma(a, 2, 1);
}

}  // namespace

double ln2_high(const Expr& like) {
  const double unit = by_type(like, 0x1p-9, 0x1p-32);
  return std::round(ln2 / unit) * unit;
}
double ln2_low(const Expr& like) { return ln2 - ln2_high(like) + 0x1.abc9e3b39803fp-56; }

Expr exp_tail(const Expr& r) {
  if (r.type() == DType::F64) return series(r, 0, 12, [](int k) { return 1 / factorial(k + 2); });
  return horner(r, {0.499999934, 0.166665205, 0.0416683899, 0.00836873558, 0.00138145597});
}

Expr scaled(const Expr& x, const Expr& exponent) {
  const Expr half = exponent >> 1;
  return x * power_of_two(half) * power_of_two(exponent - half);
}

Expr moderate_exp(const Expr& x) {
  const InPowersOfTwo parts(x);
  return small_exp(parts.rest) * power_of_two(parts.n.integer);
}

InlineCall exp(const Expr& x) {
  // Masked attention scores arrive as -inf. Inputs that would underflow are replaced by 0, and
  // their result is set to 0 afterwards, since underflow is slow.
  const Expr vanishes = x < by_type(x, -104, -746);
  const InPowersOfTwo parts(select(vanishes, 0, min(x, by_type(x, 89, 710))));
  return {select(vanishes, 0, scaled(small_exp(parts.rest), parts.n.integer))};
}

InlineCall exp2(const Expr& x) {
  const Expr inside = clamp(x, by_type(x, -151, -1076), by_type(x, 129, 1025));
  const Nearest n(inside, 1);
  return {scaled(small_exp((inside - n.real) * ln2), n.integer)};
}

// Computes half the result and doubles it, so that only the last step can overflow.
InlineCall expm1(const Expr& x) {
  const InPowersOfTwo parts(clamp(x, -40, by_type(x, 89, 710)));
  const Expr &r = parts.rest, half = power_of_two(parts.n.integer - 1);
  const Expr value = 2 * fma(half, fma(r * r, exp_tail(r), r), half - 0.5);
  return {select(abs(x) < 0x1p-60, x, value)};
}

// In float32, past 88.4 the power of two is infinite, and so the result is zero.
InlineCall expit(const Expr& x) {
  return {1 /
          (1 + (x.type() == DType::F32 ? moderate_exp(clamp(-x, -87, 89)) : maths::exp(-x).value))};
}

InlineCall sinh(const Expr& x) {
  const Expr grown = expm1(abs(x)).value;
  return {with_sign_of(0.5 * (grown + grown / (grown + 1)), x), abs(x) < by_type(x, 88, 709)};
}

InlineCall cosh(const Expr& x) {
  const Expr grown = maths::exp(abs(x)).value;
  return {0.5 * (grown + 1 / grown), abs(x) < by_type(x, 88, 709)};
}

InlineCall tanh(const Expr& x) {
  if (x.type() == DType::F64) {
    const Expr grown = expm1(2 * min(abs(x), 20)).value;
    return {with_sign_of(grown / (grown + 2), x)};
  }
  const Expr a = min(abs(x), 10), square = a * a;
  const Expr tail =
      horner(square, {-0.333332839, 0.133314913, -0.0537434979, 0.0206505868, -0.00571704451});
  return {with_sign_of(
      select(a < 0.625, fma(a * square, tail, a), 1 - 2 / (moderate_exp(a + a) + 1)), x)};
}

InlineCall erf(const Expr& x) {
  if (x.type() == DType::F64) {
    const Expr a = min(abs(x), 6);
    const auto term = [](int k) {
      return 2 * inv_sqrtpi * alternating(k) / (factorial(k) * (2 * k + 1));
    };
    return {with_sign_of(select(a < 1, a * series(a * a, 0, 18, term), 1 - erfc(a).value), x)};
  }
  const Expr a = min(abs(x), 4);
  const Expr tail = horner(a * a, {0.128379166, -0.376126271, 0.112836002, -0.0268544446,
                                   0.00518953545, -0.000802084227, 7.88912283e-05});
  const Expr log_erfc = horner(a - 1, {-1.84960561, -2.63895853, -0.843226972, -0.0410259104,
                                       0.00902600307, -0.00115041951});
  return {with_sign_of(select(a < 1, fma(a, tail, a), 1 - moderate_exp(log_erfc)), x)};
}

InlineCall erfc(const Expr& x) {
  const Expr a = min(abs(x), by_type(x, 10.1, 27.3)), square = a * a, factor = scaled_erfc(a);
  // Corrects for the rounding error of `square`, which the exponential would magnify.
  const Expr above = maths::exp(-square).value * fma(fma(-a, a, square), factor, factor);
  return {select(x < 0, 2 - above, above)};
}

InlineCall ndtr(const Expr& x) {
  if (x.type() == DType::F64) return {0.5 * erfc(x * (-sqrt2 / 2)).value};
  const Expr square = x * x;
  const Expr ratio =
      horner(square, {0.398942232, 0.0338527896, 0.00467726961, 0.000168827173, 6.35213246e-06,
                      2.27493206e-08}) /
      horner(square, {1, 0.251522273, 0.028645955, 0.00188445335, 7.36480069e-05, 1.19750371e-06});
  return {select(x > 5.1, 1, select(x < -5.1, 0, fma(x, ratio, 0.5)))};
}

}  // namespace flambeau::maths
