// The coefficients are minimax fits, from the lowest power up.
#include "loops/vector_math.h"

#include <cmath>
#include <numbers>

namespace flambeau {
namespace {

// ln 2 in two parts; the first has so few bits that its products with an exponent are exact.
constexpr double kLn2High = 0.693359375, kLn2Low = std::numbers::ln2 - kLn2High;
constexpr int kMantissaBits = 23, kExponentBias = 127;

Expr horner(const Expr& x, const std::vector<double>& coefficients) {
  Expr sum = cast(x.type(), coefficients.back());
  for (auto c = coefficients.rbegin() + 1; c != coefficients.rend(); ++c) sum = fma(sum, x, *c);
  return sum;
}

Expr bits_of(const Expr& x) { return bitcast(DType::I32, x); }
Expr power_of_two(const Expr& n) {
  return bitcast(DType::F32, (n + kExponentBias) << kMantissaBits);
}

Expr with_sign_of(const Expr& magnitude, const Expr& x) {
  return bitcast(DType::F32, bits_of(magnitude) | (bits_of(x) & INT32_MIN));
}

/// exp(x) = fraction * 2^exponent
struct Exponential {
  Expr fraction, exponent;
};

Exponential split_exp(const Expr& x) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  const Expr magic = cast(DType::F32, 0x1.8p23);
  const Expr shifted = fma(x, std::numbers::log2e, magic);
  const Expr n = shifted - magic;
  const Expr r = fma(n, -kLn2Low, fma(n, -kLn2High, x));
  return {horner(r, {1, 1, 0.499999934, 0.166665205, 0.0416683899, 0.00836873558, 0.00138145597}),
          bits_of(shifted) - bits_of(magic)};
}

/// For |x| < 87, where the result is a normal number.
Expr moderate_exp(const Expr& x) {
  const auto [fraction, exponent] = split_exp(x);
  return fraction * power_of_two(exponent);
}

Expr inline_exp(const Expr& x) {
  // Masked scores come here as -inf. They take a harmless path, since underflow is slow.
  const Expr vanishes = x < -104;
  const auto [fraction, exponent] = split_exp(select(vanishes, 0, min(x, 89)));
  const Expr half = exponent >> 1;  // Two steps reach both subnormals and infinity.
  return select(vanishes, 0, fraction * power_of_two(half) * power_of_two(exponent - half));
}

Expr inline_log(const Expr& x) {
  const Expr subnormal = x < 0x1p-126;
  const Expr bits = bits_of(select(subnormal, x * 0x1p23, x));
  // x = (1 + f) * 2^n, with 1 + f between the square roots of 1/2 and 2.
  const Expr exponent = (bits - 0x3F3504F3) >> kMantissaBits;
  const Expr f = bitcast(DType::F32, bits - (exponent << kMantissaBits)) - 1;
  const Expr n = cast(DType::F32, select(subnormal, exponent - kMantissaBits, exponent));
  const Expr tail = horner(f, {-0.499999883, 0.333333256, -0.250015833, 0.200019766, -0.166090777,
                               0.141817788, -0.13242976, 0.129046905, -0.0762210897});
  const Expr finite = fma(n, kLn2High, fma(f * f, tail, n * kLn2Low) + f);
  const Expr special = select(eq(x, 0), -INFINITY, select(x < 0, NAN, x));
  return select(x > 0 && x < INFINITY, finite, special);
}

Expr inline_tanh(const Expr& x) {
  const Expr a = min(abs(x), 10), square = a * a;
  const Expr tail =
      horner(square, {-0.333332839, 0.133314913, -0.0537434979, 0.0206505868, -0.00571704451});
  return with_sign_of(
      select(a < 0.625, fma(a * square, tail, a), 1 - 2 / (moderate_exp(a + a) + 1)), x);
}

Expr inline_erf(const Expr& x) {
  const Expr a = min(abs(x), 4);
  const Expr tail = horner(a * a, {0.128379166, -0.376126271, 0.112836002, -0.0268544446,
                                   0.00518953545, -0.000802084227, 7.88912283e-05});
  const Expr log_erfc = horner(a - 1, {-1.84960561, -2.63895853, -0.843226972, -0.0410259104,
                                       0.00902600307, -0.00115041951});
  return with_sign_of(select(a < 1, fma(a, tail, a), 1 - moderate_exp(log_erfc)), x);
}

// Past 88.4 the power of two is infinite, and so the result is zero.
Expr inline_expit(const Expr& x) { return 1 / (1 + moderate_exp(clamp(-x, -87, 89))); }

Expr inline_ndtr(const Expr& x) {
  const Expr square = x * x;
  const Expr ratio =
      horner(square, {0.398942232, 0.0338527896, 0.00467726961, 0.000168827173, 6.35213246e-06,
                      2.27493206e-08}) /
      horner(square, {1, 0.251522273, 0.028645955, 0.00188445335, 7.36480069e-05, 1.19750371e-06});
  return select(x > 5.1, 1, select(x < -5.1, 0, fma(x, ratio, 0.5)));
}

}  // namespace

// A weight below 1e-30 becomes zero: the largest weight is 1, and subnormal products are slow.
Expr softmax_weight(const Expr& x) {
  if (x.type() != DType::F32) return exp(x);
  const Expr vanishes = x < -69;
  return select(vanishes, 0, moderate_exp(select(vanishes, 0, x)));
}

std::optional<Expr> inline_call(const Expr& call) {
  if (call.type() != DType::F32) return std::nullopt;
  if (call->name == "exp") return inline_exp(call.arg(0));
  if (call->name == "log") return inline_log(call.arg(0));
  if (call->name == "tanh") return inline_tanh(call.arg(0));
  if (call->name == "erf") return inline_erf(call.arg(0));
  if (call->name == "expit") return inline_expit(call.arg(0));
  if (call->name == "ndtr") return inline_ndtr(call.arg(0));
  return std::nullopt;
}

}  // namespace flambeau
