// What the formulas of the elementary functions share. Each works in float32 and in float64.
#pragma once

#include <functional>
#include <vector>

#include "expr/expr.h"

namespace flambeau::maths {

/// Returns `single` if `x` is float32, and `twice` if it is float64.
template <class T>
T by_type(const Expr& x, const T& single, const T& twice) {
  return x.type() == DType::F32 ? single : twice;
}

inline int mantissa_bits(const Expr& x) { return by_type(x, 23, 52); }
inline Expr bits_of(const Expr& x) { return bitcast(by_type(x, DType::I32, DType::I64), x); }

/// 2^n: a float32 for an int32, and a float64 for an int64. The result must be a normal number.
inline Expr power_of_two(const Expr& n) {
  return n.type() == DType::I32 ? bitcast(DType::F32, (n + 127) << 23)
                                : bitcast(DType::F64, (n + 1023) << 52);
}

/// `x`, negated if the sign bit of `model` is set.
inline Expr with_sign_of(const Expr& x, const Expr& model) {
  const Expr sign = bits_of(model) & lowest_integer(bits_of(model).type());
  return bitcast(x.type(), bits_of(x) ^ sign);
}

/// The whole number nearest to `x * factor`, as a float and as an integer.
struct Nearest {
  // Adding 1.5 * 2^mantissa_bits rounds to an integer, and leaves that integer in the low bits.
  Nearest(const Expr& x, double factor) {
    const Expr shifter = cast(x.type(), by_type(x, 0x1.8p23, 0x1.8p52));
    const Expr shifted = fma(x, factor, shifter);
    real = shifted - shifter;
    integer = bits_of(shifted) - bits_of(shifter);
  }

  Expr real, integer;
};

/// The coefficients go from the lowest power up.
inline Expr horner(const Expr& x, const std::vector<double>& coefficients) {
  Expr sum = cast(x.type(), coefficients.back());
  for (auto c = coefficients.rbegin() + 1; c != coefficients.rend(); ++c) sum = fma(sum, x, *c);
  return sum;
}

/// Sums the first `single` terms of a power series in float32, or the first `twice` in float64.
inline Expr series(const Expr& x, int single, int twice,
                   const std::function<double(int)>& coefficient) {
  std::vector<double> coefficients(by_type(x, single, twice));
  for (int k = 0; double& c : coefficients) c = coefficient(k++);
  return horner(x, coefficients);
}

inline double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }
inline double alternating(int k) { return k % 2 == 0 ? 1 : -1; }

}  // namespace flambeau::maths
