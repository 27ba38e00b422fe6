// Special functions that the C library lacks, with PyTorch's values at their poles and edges. This
// file is compiled as C++, as CUDA C and as OpenCL C. The code that includes it defines FUNCTION
// and log_gamma, and may define double as float.

#define PI 3.14159265358979323846
#define MOST_STEPS 100000

// x^-n, for an n that is not negative.
FUNCTION double inverse_power(double x, int n) {
  double power = 1;
  for (x = 1 / x; n > 0; n >>= 1, x *= x) power *= n & 1 ? x : 1;
  return power;
}

// The sum of (x + k)^-s over k = 0, 1, ... For s = 1 its infinite part is dropped, which leaves
// minus the digamma function.
FUNCTION double power_sum(double s, double x) {
  // B(2k) / (2k)!, for the Euler-Maclaurin formula.
  const double bernoulli[] = {1.0 / 12,         -1.0 / 720,     1.0 / 30240,
                              -1.0 / 1209600,   1.0 / 47900160, -691.0 / 1307674368000,
                              1.0 / 74724249600};
  if (x < -MOST_STEPS) return NAN;
  const int n = s < 1e9 ? (int)s : 0;
  const double far = 10 + 1.5 * (s < 1000 ? s : 1000);  // Where the formula is exact enough.
  double sum = 0;
  for (; x < far; ++x) sum += n == s ? inverse_power(x, n) : pow(x, -s);
  double term = n == s ? inverse_power(x, n) : pow(x, -s);
  if (term == 0 && s > 1) return sum;
  sum += (s == 1 ? -log(x) : term * x / (s - 1)) + term / 2;
  const double inverse_square = 1 / (x * x);
  term *= s / x;
  for (int k = 0; k < 7; ++k) {
    sum += bernoulli[k] * term;
    term *= (s + 2 * k + 1) * (s + 2 * k + 2) * inverse_square;
  }
  return sum;
}

FUNCTION double digamma(double x) {
  if (x == 0) return -1 / x;
  if (x > 0) return -power_sum(1, x);
  return x == trunc(x) ? NAN : -power_sum(1, 1 - x) - PI / tan(PI * (x - trunc(x)));
}

// By the series where that converges fast, and else by the continued fraction of the complement.
FUNCTION double incomplete_gamma(double a, double x, bool upper) {
  if (!(a >= 0 && x >= 0) || (a == 0 && x == 0) || (a == INFINITY && x == INFINITY)) return NAN;
  if (a == 0 || x == INFINITY) return upper ? 0 : 1;
  if (x == 0 || a == INFINITY) return upper ? 1 : 0;
  const double front = exp(a * log(x) - x - log_gamma(a));
  if (x < a + 1) {
    double term = 1 / a, sum = term;
    for (int k = 1; k < MOST_STEPS && term > sum * DBL_EPSILON; ++k) sum += term *= x / (a + k);
    return upper ? 1 - front * sum : front * sum;
  }
  double base = x + 1 - a, ratio = INFINITY, inverse = 1 / base, fraction = inverse, change = 0;
  for (int k = 1; k < MOST_STEPS && fabs(change - 1) > DBL_EPSILON; ++k) {
    base += 2;
    inverse = 1 / (base + k * (a - k) * inverse);
    ratio = base + k * (a - k) / ratio;
    fraction *= change = inverse * ratio;
  }
  return upper ? front * fraction : 1 - front * fraction;
}

FUNCTION double special_igamma(double a, double x) { return incomplete_gamma(a, x, false); }
FUNCTION double special_igammac(double a, double x) { return incomplete_gamma(a, x, true); }

// Halley's method, from a closed form that is good to three digits.
FUNCTION double special_erfinv(double y) {
  const double size = fabs(y), fit = 0.147;
  if (!(size < 1)) return size == 1 ? y * INFINITY : NAN;
  const double tail = log1p(-size * size), middle = 2 / (PI * fit) + tail / 2;
  double x = sqrt(fmax(sqrt(middle * middle - tail / fit) - middle, 0.0));
  for (int round = 0; round < 3; ++round) {
    const double error = size < 0.5 ? erf(x) - size : 1 - size - erfc(x);
    x -= error / (2 / sqrt(PI) * exp(-x * x) + x * error);
  }
  return copysign(x, y);
}

// The modified Bessel function of order 0 or 1, times exp(-|x|): by its power series, or by its
// asymptotic series for a large x.
FUNCTION double special_scaled_bessel_i(double order, double x) {
  const double size = fabs(x);
  double term = 1, sum = 1;
  if (size < 25) {
    for (int k = 1; term > sum * DBL_EPSILON; ++k) sum += term *= x * x / (4 * k * (k + order));
    return sum * exp(-size) * (order == 0 ? 1 : x / 2);
  }
  for (int k = 1; k < 25; ++k) sum += term *= ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * size);
  return (order == 0 || x > 0 ? sum : -sum) / sqrt(2 * PI * size);
}

FUNCTION double special_i0(double x) { return special_scaled_bessel_i(0, x) * exp(fabs(x)); }

// exp(x^2) erfc(x), by its asymptotic series where the factors would overflow and underflow.
FUNCTION double special_erfcx(double x) {
  if (x < (sizeof x == 8 ? 25 : 5)) return exp(x * x) * erfc(x);
  double term = 1, sum = 1;
  for (int k = 1; k < 9; ++k) sum += term *= (1 - 2 * k) / (2 * x * x);
  return sum / (x * sqrt(PI));
}

// The inverse of the normal CDF. In the tails, by Newton's method on the logarithm of the CDF.
FUNCTION double special_ndtri(double y) {
  const double tail = y < 0.5 ? y : 1 - y;
  if (!(tail > 0 && tail < 0.01)) return tail < 0 ? NAN : sqrt(2.0) * special_erfinv(2 * y - 1);
  double x = sqrt(-log(tail));
  for (int round = 0; round < 6; ++round) {
    const double scaled = special_erfcx(x);
    x += (log(scaled / 2) - x * x - log(tail)) * scaled * sqrt(PI) / 2;
  }
  return copysign(sqrt(2.0) * x, y - 0.5);
}

// The Hurwitz zeta function.
FUNCTION double special_zeta(double s, double x) {
  if (s == 1) return INFINITY;
  if (!(s > 1)) return NAN;
  if (x <= 0 && x == trunc(x)) return INFINITY;
  return x < 0 && s != trunc(s) ? NAN : power_sum(s, x);
}

// Order zero is the digamma function.
FUNCTION double special_polygamma(double order, double x) {
  if (order == 0) return digamma(x);
  if (order == 1 && x < 0.5) return pow(PI / sin(PI * x), 2.0) - power_sum(2, 1 - x);
  const double sum = x <= 0 && x == trunc(x) ? INFINITY : power_sum(order + 1, x);
  double factor = 1;
  for (int k = 2; k <= order && k < MOST_STEPS; ++k) factor *= -k;
  return factor * sum;
}

FUNCTION double special_ndtr(double x) { return erfc(-x / sqrt(2.0)) / 2; }
FUNCTION double special_expit(double x) { return 1 / (1 + exp(-x)); }
