#include "expr/complex.h"

#include <cmath>
#include <map>
#include <numbers>

#include "base/containers.h"
#include "base/error.h"
#include "expr/syntax.h"

namespace flambeau {
namespace {

using Z = const Expr&;

Expr on_parts(Z z, const std::function<Expr(Z)>& function) {
  return complex(function(real(z)), function(imag(z)));
}

Expr times_i(Z z) { return complex(-imag(z), real(z)); }

/// -|magnitude| where `x` is negative or -0. That picks the side of a branch cut.
Expr with_sign_of(Z x, Z magnitude) { return select(x < 0 || 1 / x < 0, -magnitude, magnitude); }

Expr complex_product(Z a, Z b) {
  if (!is_complex(b.type())) return on_parts(a, [&](Z part) { return part * b; });
  if (!is_complex(a.type()) || (real(a).as_real() == 1 && imag(a).as_real() == 0)) {
    return complex_product(b, real(a));
  }
  return complex(real(a) * real(b) - imag(a) * imag(b), real(a) * imag(b) + imag(a) * real(b));
}

// Smith's method divides through by the larger part, so that no square overflows.
Expr complex_quotient(Z a, Z b) {
  if (!is_complex(b.type())) return on_parts(a, [&](Z part) { return part / b; });
  const Expr is_flat = abs(real(b)) >= abs(imag(b));
  const Expr top = select(is_flat, a, times_minus_i(a)),
             bottom = select(is_flat, b, times_minus_i(b));
  const Expr ratio = imag(bottom) / real(bottom);
  const Expr scaled = complex(real(top) + imag(top) * ratio, imag(top) - real(top) * ratio);
  return select(eq(b, 0), a / abs(real(b)), scaled / (real(bottom) + imag(bottom) * ratio));
}

Expr complex_root(Z z) {
  const Expr larger = sqrt(abs(real(z)) / 2 + abs(z) / 2);
  const Expr smaller = select(eq(larger, 0), 0, abs(imag(z)) / larger / 2);
  const Expr is_right = real(z) >= 0, is_infinite = eq(abs(imag(z)), INFINITY);
  const Expr height = select(is_infinite, INFINITY, select(is_right, smaller, larger));
  return complex(select(is_infinite, INFINITY, select(is_right, larger, smaller)),
                 with_sign_of(imag(z), height));
}

/// `a * b`, where a zero in `b` stays zero though `a` is infinite.
Expr times_exact_zero(Z a, Z b) { return select(eq(b, 0), b, a * b); }

Expr complex_exp(Z z) { return polar(exp(real(z)), imag(z)); }
Expr complex_log(Z z) { return complex(log(abs(z)), angle(z)); }

Expr complex_expm1(Z z) {
  const Expr half_sine = call("sin", {imag(z) / 2});
  return complex(call("expm1", {real(z)}) * call("cos", {imag(z)}) - 2 * half_sine * half_sine,
                 imag(exp(z)));
}

Expr complex_log1p(Z z) {
  const Expr near_zero = call("log1p", {2 * real(z) + norm(z)}) / 2;
  return complex(select(abs(z) < 0.5, near_zero, log(abs(z + 1))), angle(z + 1));
}

Expr complex_sinh(Z z) {
  return complex(call("sinh", {real(z)}) * call("cos", {imag(z)}),
                 times_exact_zero(call("cosh", {real(z)}), call("sin", {imag(z)})));
}

Expr complex_cosh(Z z) {
  return complex(call("cosh", {real(z)}) * call("cos", {imag(z)}),
                 times_exact_zero(call("sinh", {real(z)}), call("sin", {imag(z)})));
}

// Uses the addition formula for tanh, in which no step overflows.
Expr complex_tanh(Z z) {
  const Expr a = call("tanh", {real(z)}), b = call("tan", {imag(z)});
  return complex(a, b) / complex(cast(a.type(), 1), a * b);
}

// These follow Kahan's "Branch cuts for complex elementary functions".
Expr complex_asin(Z z) {
  const Expr below = sqrt(1 - z), above = sqrt(1 + z);
  return complex(call("atan2", {real(z), real(below * above)}),
                 call("asinh", {imag(conj(below) * above)}));
}

Expr complex_acos(Z z) {
  const Expr below = sqrt(1 - z), above = sqrt(1 + z);
  return complex(2 * call("atan2", {real(below), real(above)}),
                 call("asinh", {imag(conj(above) * below)}));
}

Expr complex_acosh(Z z) {
  const Expr below = sqrt(z - 1), above = sqrt(z + 1);
  return complex(call("asinh", {real(conj(below) * above)}),
                 2 * call("atan2", {imag(below), real(above)}));
}

Expr complex_atanh(Z z) { return (complex_log1p(z) - complex_log1p(-z)) / 2; }

// In float64, since the exponent magnifies the rounding of the logarithm.
Expr complex_power(Z base, Z exponent) {
  const DType type = is_complex(base.type()) ? base.type() : exponent.type();
  const Expr wide = exp(cast(DType::C128, exponent) * log(cast(DType::C128, base)));
  const Expr of_zero = eq(base, 0) && real(exponent) > 0;
  return select(eq(exponent, 0), 1, select(of_zero, 0, cast(type, wide)));
}

}  // namespace

Expr norm(Z z) { return is_complex(z.type()) ? real(z) * real(z) + imag(z) * imag(z) : z * z; }

Expr polar(Z magnitude, Z angle) {
  return complex(magnitude * call("cos", {angle}),
                 times_exact_zero(magnitude, call("sin", {angle})));
}

Expr complex_operation(Kind kind, const Exprs& args) {
  const Expr &a = args.front(), &b = args.back();
  const bool a_is_real = !is_complex(a.type()), b_is_real = !is_complex(b.type());
  switch (kind) {
    case Kind::Real:
    case Kind::Imag:
      if (a.kind() == Kind::Complex) return a.arg(kind == Kind::Real ? 0 : 1);
      return Expr(ExprNode{.kind = kind, .type = real_type(a.type()), .args = args});
    case Kind::Select:
    case Kind::Guard:
      return complex(make(kind, {a, real(args[1]), real(b)}),
                     make(kind, {a, imag(args[1]), imag(b)}));
    // A real operand leaves the other's imaginary part as it is, with the sign of its zero.
    case Kind::Add:
      return complex(real(a) + real(b), a_is_real   ? imag(b)
                                        : b_is_real ? imag(a)
                                                    : imag(a) + imag(b));
    case Kind::Sub: return a + -b;
    case Kind::Neg: return on_parts(a, std::negate());
    case Kind::Mul: return complex_product(a, b);
    case Kind::Fma: return a * args[1] + b;
    case Kind::Div: return complex_quotient(a_is_real ? cast(b.type(), a) : a, b);
    case Kind::Eq: return eq(real(a), real(b)) && eq(imag(a), imag(b));
    case Kind::Abs: return call("hypot", {real(a), imag(a)});
    case Kind::Sqrt: return complex_root(a);
    default: throw Error(cat(spelling(kind), " does not take complex numbers"));
  }
}

Expr complex_call(std::string_view function, const Exprs& args) {
  using std::numbers::ln10, std::numbers::ln2;
  static const std::map<std::string_view, Expr (*)(Z)> kFunctions{
      {"exp", complex_exp},
      {"exp2", [](Z z) { return exp(z * ln2); }},
      {"expm1", complex_expm1},
      {"expit", [](Z z) { return 1 / (1 + exp(-z)); }},
      {"log", complex_log},
      {"log2", [](Z z) { return log(z) / ln2; }},
      {"log10", [](Z z) { return log(z) / ln10; }},
      {"log1p", complex_log1p},
      {"sinh", complex_sinh},
      {"cosh", complex_cosh},
      {"tanh", complex_tanh},
      {"sin", [](Z z) { return times_minus_i(complex_sinh(times_i(z))); }},
      {"cos", [](Z z) { return complex_cosh(times_i(z)); }},
      {"tan", [](Z z) { return times_minus_i(complex_tanh(times_i(z))); }},
      {"asin", complex_asin},
      {"acos", complex_acos},
      {"atan", [](Z z) { return times_minus_i(complex_atanh(times_i(z))); }},
      {"asinh", [](Z z) { return times_minus_i(complex_asin(times_i(z))); }},
      {"acosh", complex_acosh},
      {"atanh", complex_atanh},
  };
  if (function == "pow") return complex_power(args[0], args[1]);
  require(kFunctions.contains(function), function, " does not take complex numbers");
  return kFunctions.at(function)(args[0]);
}

// A product multiplies the magnitudes and adds the angles, in float64.
Expr complex_reduction(Combiner combiner, const Exprs& counters, Z body) {
  if (combiner == Combiner::Sum) {
    return on_parts(body, [&](Z part) { return reduce(combiner, counters, part); });
  }
  require(combiner == Combiner::Product, "complex numbers have no order");
  const Expr wide = cast(DType::C128, body);
  return cast(body.type(), polar(reduce(combiner, counters, abs(wide)),
                                 reduce(Combiner::Sum, counters, angle(wide))));
}

}  // namespace flambeau
