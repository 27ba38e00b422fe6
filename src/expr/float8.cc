#include "expr/float8.h"

#include <array>
#include <cmath>

namespace flambeau {
namespace {

constexpr int kSignBit = 0x80, kSingleFractionBits = 23, kSingleBias = 127;

/// A magnitude is the seven bits below the sign.
struct Float8 {
  int fraction_bits, bias;
  int largest;   ///< The magnitude of the largest finite number.
  int overflow;  ///< What a larger number becomes. If above `largest`, it is infinity or NaN.
  int nan;       ///< If this is the sign bit, there is no -0.

  int shift() const { return kSingleFractionBits - fraction_bits; }
  int rebias() const { return (kSingleBias - bias) << fraction_bits; }
  double smallest() const { return std::ldexp(1.0, 1 - bias - fraction_bits); }
};

const Float8& float8_of(DType type) {
  static constexpr std::array<Float8, 4> kFormats{{
      {3, 7, 0x7E, 0x7E, 0x7F},
      {2, 15, 0x7B, 0x7C, 0x7F},
      {3, 8, 0x7F, kSignBit, kSignBit},
      {2, 16, 0x7F, kSignBit, kSignBit},
  }};
  return kFormats.at(static_cast<int>(type) - static_cast<int>(DType::F8E4M3));
}

}  // namespace

Expr decode_float8(const Expr& x) {
  const Float8& f = float8_of(x.type());
  const Expr bits = cast(DType::I32, bitcast(DType::U8, x)), magnitude = bits & (kSignBit - 1);
  const Expr finite =
      select(magnitude < 1 << f.fraction_bits, cast(DType::F32, magnitude) * f.smallest(),
             bitcast(DType::F32, (magnitude + f.rebias()) << f.shift()));
  const Expr size = select(magnitude <= f.largest, finite,
                           select(eq(magnitude, f.overflow), cast(DType::F32, INFINITY), NAN));
  return select(eq(bits, f.nan), NAN, select(bits < kSignBit, size, -size));
}

Expr encode_float8(DType type, const Expr& x) {
  const Float8& f = float8_of(type);
  const Expr bits = bitcast(DType::I32, abs(x));
  const Expr to_even = ((bits >> f.shift()) & 1) + ((1 << (f.shift() - 1)) - 1);
  const Expr rounded =
      select(abs(x) < std::ldexp(1.0, 1 - f.bias), cast(DType::I32, round(abs(x) / f.smallest())),
             ((bits + to_even) >> f.shift()) - f.rebias());
  const Expr magnitude =
      select(is_nan(x), f.nan, select(rounded <= f.largest, rounded, f.overflow));
  const Expr has_sign = bitcast(DType::I32, x) < 0 && (f.nan != kSignBit || ne(magnitude, 0));
  return bitcast(type, cast(DType::U8, select(has_sign, magnitude | kSignBit, magnitude)));
}

}  // namespace flambeau
