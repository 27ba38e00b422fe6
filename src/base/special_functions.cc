#include "base/special_functions.h"

#include <array>
#include <cfloat>
#include <cmath>
#include <numbers>

namespace flambeau {
namespace {

using std::numbers::pi;

/// B(2k) / (2k)!, for the Euler-Maclaurin formula.
constexpr std::array kBernoulli{1.0 / 12,         -1.0 / 720,     1.0 / 30240,
                                -1.0 / 1209600,   1.0 / 47900160, -691.0 / 1307674368000,
                                1.0 / 74724249600};
constexpr int kMostSteps = 100'000;

/// The sum of (x + k)^-s over k = 0, 1, ... For s = 1 its infinite part is dropped, which leaves
/// minus the digamma function.
double power_sum(double s, double x) {
  if (x < -kMostSteps) return NAN;
  double sum = 0;
  while (x < 16 + s) sum += std::pow(x++, -s);
  double term = std::pow(x, -s);
  sum += (s == 1 ? -std::log(x) : term * x / (s - 1)) + term / 2;
  term *= s / x;
  for (const double coefficient : kBernoulli) {
    sum += coefficient * term;
    term *= (s + 1) * (s + 2) / (x * x);
    s += 2;
  }
  return sum;
}

double digamma(double x) {
  if (x == 0) return -1 / x;
  if (x > 0) return -power_sum(1, x);
  return x == std::trunc(x) ? NAN : digamma(1 - x) - pi / std::tan(pi * (x - std::trunc(x)));
}

/// By the series where that converges fast, and else by the continued fraction of the complement.
double incomplete_gamma(double a, double x, bool upper) {
  if (!(a >= 0 && x >= 0) || (a == 0 && x == 0) || (std::isinf(a) && std::isinf(x))) return NAN;
  if (a == 0 || std::isinf(x)) return upper ? 0 : 1;
  if (x == 0 || std::isinf(a)) return upper ? 1 : 0;
  const double front = std::exp(a * std::log(x) - x - log_gamma(a));
  if (x < a + 1) {
    double term = 1 / a, sum = term;
    for (int k = 1; k < kMostSteps && term > sum * DBL_EPSILON; ++k) sum += term *= x / (a + k);
    return upper ? 1 - front * sum : front * sum;
  }
  double base = x + 1 - a, ratio = INFINITY, inverse = 1 / base, fraction = inverse, change = 0;
  for (int k = 1; k < kMostSteps && std::abs(change - 1) > DBL_EPSILON; ++k) {
    base += 2;
    inverse = 1 / (base + k * (a - k) * inverse);
    ratio = base + k * (a - k) / ratio;
    fraction *= change = inverse * ratio;
  }
  return upper ? front * fraction : 1 - front * fraction;
}

}  // namespace

double log_gamma(double x) {
  int sign = 0;
  return lgamma_r(x, &sign);  // Plain lgamma writes to a global.
}

// Halley's method, from a closed form that is good to three digits.
double inverse_erf(double y) {
  const double size = std::abs(y);
  if (!(size < 1)) return size == 1 ? y * INFINITY : NAN;
  constexpr double kFit = 0.147;
  const double tail = std::log1p(-size * size), middle = 2 / (pi * kFit) + tail / 2;
  double x = std::sqrt(std::fmax(std::sqrt(middle * middle - tail / kFit) - middle, 0));
  for (int step = 0; step < 3; ++step) {
    const double error = size < 0.5 ? std::erf(x) - size : 1 - size - std::erfc(x);
    x -= error / (2 * std::numbers::inv_sqrtpi * std::exp(-x * x) + x * error);
  }
  return std::copysign(x, y);
}

double bessel_i0(double x) {
  if (!std::isfinite(x)) return NAN;
  double term = 1, sum = 1;
  for (double k = 2; term > sum * DBL_EPSILON; k += 2) sum += term *= x * x / (k * k);
  return sum;
}

double polygamma(double order, double x) {
  if (order == 0) return digamma(x);
  if (order == 1 && x < 0.5) return std::pow(pi / std::sin(pi * x), 2) - power_sum(2, 1 - x);
  const double sum = x <= 0 && x == std::trunc(x) ? INFINITY : power_sum(order + 1, x);
  return (std::fmod(order, 2) == 1 ? 1 : -1) * std::tgamma(order + 1) * sum;
}

double lower_gamma(double a, double x) { return incomplete_gamma(a, x, false); }
double upper_gamma(double a, double x) { return incomplete_gamma(a, x, true); }

}  // namespace flambeau
