// Rounding, and the elementary and special functions.
#include <numbers>

#include "frontend/aten/families.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"

namespace flambeau::aten {
namespace {

using std::numbers::pi;

Convert library(const char* name) {
  return unary(Floating, [=](const Expr& x) { return call(name, {x}); });
}

Convert library2(const char* name) {
  return binary(Floating, [=](const Expr& x, const Expr& y) { return call(name, {x, y}); });
}

Convert from_pair(const char* first, const char* second, const Binary& function) {
  return [=](Builder& b, Args& args) {
    return zip(b, {args.tensor(first), args.tensor(second)},
               [&](const Exprs& x) { return function(x[0], x[1]); });
  };
}

Convert rounding(Kind kind) {
  return unary(Common, [=](const Expr& x) { return is_float(x.type()) ? make(kind, {x}) : x; });
}

Results round_to_decimals(Builder& b, Args& args) {
  const int64_t decimals = args.integer("decimals", 0);
  if (decimals == 0) return rounding(Kind::Round)(b, args);
  const double scale = std::pow(10.0, std::abs(decimals));
  return map_self(b, args, [&](const Expr& x) {
    return decimals < 0 ? round(x / scale) * scale : round(x * scale) / scale;
  });
}

Results logit(Builder& b, Args& args) {
  const double eps = args.real("eps", -1);
  return map_self(b, args, [&](const Expr& x) {
    const Expr z =
        eps < 0 ? x : select(x < eps, eps, select(x > 1 - as(x, eps), 1 - as(x, eps), x));
    return log(z / (1 - z));
  });
}

Results nan_to_num(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const double largest = highest_value(is_whole(x.dtype()) ? DType::F64 : real_type(x.dtype()));
  const double nan = args.real("nan", 0), high = args.real("posinf", largest),
               low = args.real("neginf", -largest);
  if (is_whole(x.dtype())) return x;
  const auto finite = [&](const Expr& e) {
    return select(is_nan(e), nan, select(eq(e, INFINITY), high, select(eq(e, -INFINITY), low, e)));
  };
  return map_self(b, args, [&](const Expr& e) {
    return is_complex(e.type()) ? complex(finite(real(e)), finite(imag(e))) : finite(e);
  });
}

/// log(base^x + base^y), for the base whose natural logarithm is `unit`.
Convert log_add(double unit) {
  return binary(Floating, [=](const Expr& x, const Expr& y) {
    const Expr is_less = real(x) < real(y), high = select(is_less, y, x),
               low = select(is_less, x, y);
    return select(is_inf(x) && eq(x, y), x, high + log1p(exp((low - high) * unit)) / unit);
  });
}

Results frexp(Builder& /*b*/, Args& args) {
  const Tensor x = args.tensor("self");
  const Expr wide = cast(DType::F64, x.element());
  const Expr exponent =
      select(eq(wide, 0) || is_inf(wide) || is_nan(wide), 0, call("logb", {wide}) + 1);
  const Expr half = floor(exponent / 2);  // Two steps, since 2^exponent may be out of range.
  const Expr mantissa = wide * call("exp2", {-half}) * call("exp2", {half - exponent});
  return Tensors{{x.shape(), cast(x.dtype(), mantissa)}, {x.shape(), cast(DType::I32, exponent)}};
}

// Adjacent floats have bit patterns that are adjacent integers.
Results next_after(Builder& b, Args& args) {
  const DType dtype = result_type({args.tensor("self"), args.tensor("other")});
  const DType bits = size_of(dtype) == 2   ? DType::I16
                     : size_of(dtype) == 4 ? DType::I32
                                           : DType::I64;
  return zip(
      b, {cast(dtype, args.tensor("self")), cast(dtype, args.tensor("other"))},
      [&](const Exprs& in) {
        const Expr x = widen(in[0]), y = widen(in[1]);
        const Expr stepped = bitcast(bits, in[0]) + cast(bits, select(eq(x < y, x > 0), 1, -1));
        const Expr smallest = (bitcast(bits, in[1]) & lowest_integer(bits)) | 1;
        return select(is_nan(x) || is_nan(y), cast(dtype, NAN),
                      select(eq(x, y), in[1], bitcast(dtype, select(eq(x, 0), smallest, stepped))));
      });
}

Expr sine_over_angle(const Expr& x) { return select(eq(x, 0), 1, call("sin", {x}) / x); }

Expr scaled_bessel(int order, const Expr& x) { return call("scaled_bessel_i", {order, x}); }
Expr bessel_i1(const Expr& x) { return scaled_bessel(1, x) * exp(abs(x)); }

Expr log_normal_distribution(const Expr& x) {
  const Expr t = x / std::numbers::sqrt2;
  return select(x < -1, log(call("erfcx", {-t}) / 2) - t * t, log1p(call("erfc", {t}) / -2));
}

Results polygamma(Builder& b, Args& args) {
  return map_self(b, args,
                  [&](const Expr& x) { return call("polygamma", {args.integer("n"), x}); });
}

Results multivariate_lgamma(Builder& b, Args& args) {
  const double p = args.real("p");
  return map_self(b, args, [&](const Expr& x) {
    Expr sum = as(x, p * (p - 1) / 4 * std::log(pi));
    for (int i = 0; i < p; ++i) sum = sum + call("lgamma", {x - i / 2.0});
    return sum;
  });
}

}  // namespace

Converters maths() {
  using E = const Expr&;
  return {
      {"floor", rounding(Kind::Floor)},
      {"ceil", rounding(Kind::Ceil)},
      {"trunc fix", rounding(Kind::Trunc)},
      {"round special_round", round_to_decimals},
      {"frac", unary(Floating, [](E x) { return x - trunc(x); })},
      {"reciprocal", unary(Floating, [](E x) { return 1 / x; })},
      {"sqrt", unary(Floating, sqrt)},
      {"rsqrt", unary(Floating, [](E x) { return 1 / sqrt(x); })},
      {"deg2rad", unary(Floating, [](E x) { return x * (pi / 180); })},
      {"rad2deg", unary(Floating, [](E x) { return x * (180 / pi); })},
      {"angle", unary(Floating,
                      [](E x) {
                        return is_complex(x.type()) ? angle(x)
                                                    : select(is_nan(x), x, as(x, x < 0) * pi);
                      })},
      {"complex", from_pair("real", "imag", complex)},
      {"polar", from_pair("abs", "angle", polar)},
      {"sinc special_sinc", unary(Floating, [](E x) { return sine_over_angle(x * pi); })},
      {"exp", library("exp")},
      {"exp2 special_exp2", library("exp2")},
      {"expm1 special_expm1", library("expm1")},
      {"log", library("log")},
      {"log2", library("log2")},
      {"log10", library("log10")},
      {"log1p special_log1p", library("log1p")},
      {"sin", library("sin")},
      {"cos", library("cos")},
      {"tan", library("tan")},
      {"asin arcsin", library("asin")},
      {"acos arccos", library("acos")},
      {"atan arctan", library("atan")},
      {"sinh", library("sinh")},
      {"cosh", library("cosh")},
      {"tanh", library("tanh")},
      {"asinh arcsinh", library("asinh")},
      {"acosh arccosh", library("acosh")},
      {"atanh arctanh", library("atanh")},
      {"erf special_erf", library("erf")},
      {"erfc special_erfc", library("erfc")},
      {"erfinv special_erfinv", library("erfinv")},
      {"lgamma special_gammaln", library("lgamma")},
      {"i0 special_i0 special_modified_bessel_i0", library("i0")},
      {"special_i0e", unary(Floating, [](E x) { return scaled_bessel(0, x); })},
      {"special_i1e", unary(Floating, [](E x) { return scaled_bessel(1, x); })},
      {"special_i1 special_modified_bessel_i1", unary(Floating, bessel_i1)},
      {"special_spherical_bessel_j0",
       unary(Floating, [](E x) { return select(is_inf(x), 0, sine_over_angle(x)); })},
      {"special_erfcx", library("erfcx")},
      {"special_ndtr", library("ndtr")},
      {"special_ndtri", library("ndtri")},
      {"special_log_ndtr", unary(Floating, log_normal_distribution)},
      {"special_zeta", library2("zeta")},
      {"special_entr",
       unary(Floating, [](E x) { return select(x < 0, -INFINITY, 0 - xlogy(x, x)); })},
      {"special_xlog1py",
       binary(Floating, [](E x, E y) { return select(eq(x, 0) && !is_nan(y), 0, x * log1p(y)); })},
      {"digamma special_digamma special_psi",
       unary(Floating, [](E x) { return call("polygamma", {0, x}); })},
      {"polygamma special_polygamma", polygamma},
      {"mvlgamma special_multigammaln", multivariate_lgamma},
      {"igamma special_gammainc", library2("igamma")},
      {"igammac special_gammaincc", library2("igammac")},
      {"atan2 arctan2", library2("atan2")},
      {"hypot", library2("hypot")},
      {"copysign", binary(Floating, copy_sign)},
      {"xlogy special_xlogy", binary(Floating, xlogy)},
      {"logaddexp", log_add(1)},
      {"logaddexp2", log_add(std::numbers::ln2)},
      {"logit special_logit", logit},
      {"nan_to_num", nan_to_num},
      {"ldexp", binary(Floating, [](E x, E y) { return x * call("exp2", {y}); })},
      {"frexp", frexp},
      {"nextafter", next_after},
  };
}

}  // namespace flambeau::aten
