// The trigonometric functions and their inverses, and also hypot and fmod.
#include <cmath>
#include <numbers>

#include "loops/maths/functions.h"
#include "loops/maths/support.h"

namespace flambeau::maths {
namespace {

using std::numbers::pi;

/// Range reduction: an angle as a number of quarter turns, and the sine and cosine of the
/// remainder.
class Angle {
 public:
  explicit Angle(const Expr& x) : x_(x), quarters_(x, 2 / pi) {
    // These parts of pi / 2 have enough digits for any x that `is_small`.
    const std::vector<double> single{0x1.921fb6p0, -0x1.777a5cp-25, -0x1.ee59dap-50};
    const std::vector<double> twice{pi / 2, 0x1.1a62633145c07p-54, -0x1.f1976b7ed8fbcp-110};
    Expr r = x;
    for (const double part : by_type(x, single, twice)) r = fma(quarters_.real, -part, r);
    const Expr z = r * r;
    const auto odd = [](int k) { return -alternating(k) / factorial(2 * k + 3); };
    sine_ = select(eq(x, 0), x, fma(r * z, series(z, 4, 8, odd), r));
    cosine_ = series(z, 6, 9, [](int k) { return alternating(k) / factorial(2 * k); });
  }

  /// The sine of this angle plus `more` quarter turns.
  InlineCall sine(int more) const {
    const Expr turns = quarters_.integer + more;
    const Expr sign = bitcast(x_.type(), turns << (8 * size_of(x_.type()) - 2));
    return {with_sign_of(select(eq(turns & 1, 0), sine_, cosine_), sign), is_small()};
  }
  InlineCall tangent() const {
    const Expr is_even = eq(quarters_.integer & 1, 0);
    return {select(is_even, sine_, -cosine_) / select(is_even, cosine_, sine_), is_small()};
  }

 private:
  Expr is_small() const { return abs(x_) < by_type(x_, 0x1p18, 0x1p30); }

  Expr x_;
  Nearest quarters_;
  Expr sine_, cosine_;
};

Expr other_side(const Expr& x) { return sqrt(fma(-x, x, 1)); }

}  // namespace

InlineCall sin(const Expr& x) { return Angle(x).sine(0); }
InlineCall cos(const Expr& x) { return Angle(x).sine(1); }
InlineCall tan(const Expr& x) { return Angle(x).tangent(); }

InlineCall asin(const Expr& x) { return {atan2(x, other_side(x)).value}; }
InlineCall acos(const Expr& x) { return {atan2(other_side(x), x).value}; }
InlineCall atan(const Expr& x) {
  return {atan2(clamp(x, -0x1p100, 0x1p100), cast(x.type(), 1)).value};
}

// Writes the angle as a whole number of eighths of a turn, plus or minus at most a sixteenth.
InlineCall atan2(const Expr& y, const Expr& x) {
  const Expr small = min(abs(x), abs(y)), large = max(abs(x), abs(y));
  const Expr is_diagonal = small > large * (std::numbers::sqrt2 - 1);
  const Expr t = select(is_diagonal, small - large, small) /
                 select(is_diagonal, small + large, select(eq(large, 0), 1, large));
  const auto term = [](int k) { return -alternating(k) / (2 * k + 3); };
  Expr rest = fma(t * t * t, series(t * t, 8, 19, term), t), eighths = cast(x.type(), is_diagonal);
  const auto reflect = [&](const Expr& condition, int about) {
    rest = select(condition, -rest, rest);
    eighths = select(condition, about - eighths, eighths);
  };
  reflect(abs(y) > abs(x), 2);
  reflect(bits_of(x) < 0, 4);
  const auto high = by_type<double>(x, static_cast<float>(pi / 4), pi / 4);
  const Expr angle = fma(eighths, high, fma(eighths, pi / 4 - high + 0x1.1a62633145c07p-55, rest));
  return {with_sign_of(angle, y), large < by_type(x, 0x1p126, 0x1p1022)};
}

InlineCall hypot(const Expr& x, const Expr& y) {
  const Expr large = max(abs(x), abs(y)), limit = by_type(x, 0x1p50, 0x1p480);
  return {sqrt(fma(x, x, y * y)), eq(large, 0) || (large > 1 / limit && large < limit)};
}

// The quotient may have been rounded up to the next whole number. Each step after it is exact.
InlineCall fmod(const Expr& x, const Expr& y) {
  const Expr a = abs(x), b = abs(y), quotient = trunc(a / b), rest = fma(-quotient, b, a);
  return {with_sign_of(select(rest < 0, rest + b, rest), x),
          quotient < std::ldexp(1, mantissa_bits(x)) && b < INFINITY};
}

}  // namespace flambeau::maths
