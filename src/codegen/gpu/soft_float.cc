#include "codegen/gpu/soft_float.h"

#include <map>

#include "base/containers.h"
#include "base/text.h"
#include "codegen/gpu/arithmetic.h"

namespace flambeau {

const char* const kSoftFloatText = R"c(
#define double ulong
#define ROUTINE static __attribute__((noinline))
#define F64_SIGN 0x8000000000000000UL
#define F64_INFINITY 0x7FF0000000000000UL
#define F64_NAN 0x7FF8000000000000UL
#define F64_ONE 0x3FF0000000000000UL
#define F64_WHOLE 0x4330000000000000UL  // From 2^52 on, every number is an integer.

// The magnitude m * 2^e.
typedef struct { ulong m; int e; } Parts;

// Unless it is zero, the highest bit of m is bit 52.
FUNCTION Parts unpack(ulong magnitude, int digits, int bias) {
  const int biased = magnitude >> (digits - 1);
  const ulong m = magnitude - ((ulong)max(biased - 1, 0) << (digits - 1));
  const int shift = (int)clz(m) - 11;
  return (Parts){m << shift, max(biased, 1) - bias - (digits - 1) - shift};
}
FUNCTION Parts f64_parts(double x) { return unpack(x & ~F64_SIGN, 53, 1023); }

// The nearest magnitude. The lowest bit of m must be set if any beyond it were dropped.
FUNCTION ulong pack(ulong m, int e, int digits, int bias) {
  if (m == 0) return 0;
  const int biased = e + 63 - (int)clz(m) + bias, dropped = 64 - digits + max(1 - biased, 0);
  if (biased > 2 * bias) return (ulong)(2 * bias + 1) << (digits - 1);
  if (dropped > 64) return 0;
  m <<= clz(m);
  const ulong kept = m >> 1 >> (dropped - 1), rest = m << (64 - dropped);
  return ((ulong)max(biased - 1, 0) << (digits - 1)) + kept + ((rest | (kept & 1)) > F64_SIGN);
}

FUNCTION double f64_abs(double x) { return x & ~F64_SIGN; }
FUNCTION double f64_neg(double x) { return x ^ F64_SIGN; }
FUNCTION bool f64_is_nan(double x) { return f64_abs(x) > F64_INFINITY; }
FUNCTION long f64_rank(double x) { return x & F64_SIGN ? -(long)f64_abs(x) : (long)x; }
FUNCTION bool f64_le(double a, double b) {
  return !f64_is_nan(a) && !f64_is_nan(b) && f64_rank(a) <= f64_rank(b);
}
FUNCTION bool f64_lt(double a, double b) { return f64_le(a, b) && !f64_le(b, a); }
FUNCTION bool f64_eq(double a, double b) { return f64_le(a, b) && f64_le(b, a); }
FUNCTION double f64_min(double a, double b) { return f64_lt(b, a) || f64_is_nan(b) ? b : a; }
FUNCTION double f64_max(double a, double b) { return f64_lt(a, b) || f64_is_nan(b) ? b : a; }

// Of 128 bits, the high word first.
FUNCTION ulong2 shift_down(ulong2 x, int count) {
  if (count >= 128) return (ulong2)(0, (x.x | x.y) != 0);
  if (count >= 64) x = (ulong2)(0, x.x | (x.y != 0)), count -= 64;
  if (count == 0) return x;
  return (ulong2)(x.x >> count, x.x << (64 - count) | x.y >> count | (x.y << (64 - count) != 0));
}
FUNCTION ulong2 negated(ulong2 x) { return (ulong2)(~x.x + (x.y == 0), -x.y); }

ROUTINE double f64_fma(double a, double b, double c) {
  ulong sign = (a ^ b) & F64_SIGN;
  const bool subtracts = sign != (c & F64_SIGN), is_zero = f64_abs(a) == 0 || f64_abs(b) == 0;
  if (f64_is_nan(a) || f64_is_nan(b) || f64_is_nan(c)) return F64_NAN;
  if (max(f64_abs(a), f64_abs(b)) == F64_INFINITY) {
    return is_zero || (subtracts && f64_abs(c) == F64_INFINITY) ? F64_NAN : sign | F64_INFINITY;
  }
  if (is_zero) return f64_abs(c) == 0 ? c & sign : c;
  if (f64_abs(c) == F64_INFINITY) return c;
  const Parts x = f64_parts(a), y = f64_parts(b), z = f64_parts(c);
  const int of_product = x.e + y.e - 20, of_term = z.m == 0 ? of_product : z.e - 73;
  const int e = max(of_product, of_term);
  const ulong2 product = shift_down((ulong2)(mul_hi(x.m << 10, y.m << 10), x.m * y.m << 20), e - of_product);
  ulong2 sum = shift_down((ulong2)(z.m << 9, 0), e - of_term);
  sum = (subtracts ? negated(sum) : sum) + product;
  sum.x += sum.y < product.y;
  if (sum.x & F64_SIGN) sum = negated(sum), sign ^= F64_SIGN;
  const int excess = 64 - (int)clz(sum.x);
  return (sum.x | sum.y) == 0 ? 0 : sign | pack(shift_down(sum, excess).y, e + excess, 53, 1023);
}
FUNCTION double f64_add(double a, double b) { return f64_fma(a, F64_ONE, b); }
FUNCTION double f64_sub(double a, double b) { return f64_add(a, f64_neg(b)); }
FUNCTION double f64_mul(double a, double b) { return f64_fma(a, b, F64_SIGN); }

// These two find one bit in each round.
ROUTINE double f64_div(double a, double b) {
  const ulong sign = (a ^ b) & F64_SIGN;
  const bool is_infinite = f64_abs(a) == F64_INFINITY || f64_abs(b) == 0;
  const bool is_zero = f64_abs(a) == 0 || f64_abs(b) == F64_INFINITY;
  if (f64_is_nan(a) || f64_is_nan(b) || (is_infinite && is_zero)) return F64_NAN;
  if (is_infinite || is_zero) return sign | (is_zero ? 0 : F64_INFINITY);
  const Parts x = f64_parts(a), y = f64_parts(b);
  ulong quotient = 0, rest = x.m;
  for (int bit = 0; bit < 57; ++bit) {
    quotient = quotient << 1 | (rest >= y.m);
    rest = (rest >= y.m ? rest - y.m : rest) << 1;
  }
  return sign | pack(quotient | (rest != 0), x.e - y.e - 56, 53, 1023);
}
ROUTINE double f64_sqrt(double a) {
  if (f64_abs(a) == 0 || a == F64_INFINITY) return a;
  if (a > F64_INFINITY) return F64_NAN;
  const Parts x = f64_parts(a);
  ulong digits = x.m << (10 + (x.e & 1)), root = 0, rest = 0;
  for (int bit = 0; bit < 57; ++bit, digits <<= 2) {
    const ulong trial = root << 2 | 1;
    rest = rest << 2 | digits >> 62;
    root = root << 1 | (rest >= trial);
    if (rest >= trial) rest -= trial;
  }
  return pack(root | (rest != 0), (x.e - (x.e & 1) - 60) / 2, 53, 1023);
}

FUNCTION double f64_round(double x) {
  if (f64_abs(x) >= F64_WHOLE) return x;
  return (x & F64_SIGN) | f64_sub(f64_add(f64_abs(x), F64_WHOLE), F64_WHOLE);
}
FUNCTION double f64_floor(double x) {
  return f64_lt(x, f64_round(x)) ? f64_sub(f64_round(x), F64_ONE) : f64_round(x);
}
FUNCTION double f64_ceil(double x) { return f64_neg(f64_floor(f64_neg(x))); }
FUNCTION double f64_trunc(double x) { return (x & F64_SIGN) | f64_floor(f64_abs(x)); }

FUNCTION double f64_of_ulong(ulong x) { return pack(x, 0, 53, 1023); }
FUNCTION double f64_of_long(long x) { return (x & F64_SIGN) | f64_of_ulong(abs(x)); }
FUNCTION double f64_of_float(float x) {
  const ulong sign = (ulong)as_uint(x) >> 31 << 63;
  const Parts parts = unpack(as_uint(x) & 0x7FFFFFFF, 24, 127);
  return sign | (isnan(x) ? F64_NAN : isinf(x) ? F64_INFINITY : pack(parts.m, parts.e, 53, 1023));
}
FUNCTION float f64_to_float(double x) {
  const Parts parts = f64_parts(x);
  return f64_is_nan(x) ? NAN : as_float((uint)(x >> 63 << 31 | pack(parts.m, parts.e, 24, 127)));
}
// What does not fit in this many bits gives the lowest number that does.
FUNCTION long f64_to_integer(double x, int bits) {
  const Parts parts = f64_parts(x);
  if (parts.e + 52 >= bits - 1) return (long)(~0UL << (bits - 1));
  const long size = parts.e >= 0 ? parts.m << parts.e : parts.m >> min(-parts.e, 63);
  return x & F64_SIGN ? -size : size;
}
)c";

namespace {

// No cast joins float64 to a half type: `cast` goes through float32.
std::string soft_conversion(DType from, DType to, const std::string& x) {
  if (to == DType::F64) {
    if (is_float(from)) return cat("f64_of_float(", x, ")");
    return cat(from == DType::U64 ? "f64_of_ulong(" : "f64_of_long(", x, ")");
  }
  if (to == DType::Bool) return cat("f64_abs(", x, ") != 0");
  if (is_float(to)) return cat("f64_to_float(", x, ")");
  return cat("f64_to_integer(", x, size_of(to) == 8 ? ", 64)" : ", 32)");
}

}  // namespace

std::optional<std::string> soft_operation(const Expr& e, const std::vector<std::string>& args) {
  using enum Kind;
  static const std::map<Kind, const char*> kNames{
      {Add, "add"},   {Sub, "sub"},     {Mul, "mul"},   {Div, "div"},     {Min, "min"},
      {Max, "max"},   {Eq, "eq"},       {Lt, "lt"},     {Le, "le"},       {Neg, "neg"},
      {Abs, "abs"},   {Floor, "floor"}, {Ceil, "ceil"}, {Trunc, "trunc"}, {Round, "round"},
      {Sqrt, "sqrt"}, {Fma, "fma"}};
  const DType operand = e.args().back().type();
  if (e.type() != DType::F64 && operand != DType::F64) return std::nullopt;
  if (kNames.contains(e.kind())) return cat("f64_", kNames.at(e.kind()), "(", join(args), ")");
  if (e.kind() == Cast) return soft_conversion(operand, e.type(), args[0]);
  if (e.kind() == Bitcast) return args[0];
  if (e.kind() != Call) return std::nullopt;
  const auto single = [](const std::string& x) {
    return soft_conversion(DType::F64, DType::F32, x);
  };
  return soft_conversion(DType::F32, DType::F64, c_call(e->name, mapped(args, single)));
}

}  // namespace flambeau
