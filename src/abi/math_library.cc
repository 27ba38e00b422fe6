#include "abi/math_library.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

namespace flambeau {
namespace {

template <double (*Function)(double)>
double unary(double x, double /*unused*/) {
  return Function(x);
}

double log_gamma(double x) {
  int sign = 0;
  return lgamma_r(x, &sign);  // Plain lgamma writes to a global.
}

#define FUNCTION
#include "abi/special_functions.inc"

constexpr auto kLibrary = std::to_array<MathFunction>({
    {"exp", 1, unary<std::exp>},
    {"exp2", 1, unary<std::exp2>},
    {"expm1", 1, unary<std::expm1>},
    {"log", 1, unary<std::log>},
    {"log2", 1, unary<std::log2>},
    {"log10", 1, unary<std::log10>},
    {"log1p", 1, unary<std::log1p>},
    {"sin", 1, unary<std::sin>},
    {"cos", 1, unary<std::cos>},
    {"tan", 1, unary<std::tan>},
    {"asin", 1, unary<std::asin>},
    {"acos", 1, unary<std::acos>},
    {"atan", 1, unary<std::atan>},
    {"sinh", 1, unary<std::sinh>},
    {"cosh", 1, unary<std::cosh>},
    {"tanh", 1, unary<std::tanh>},
    {"asinh", 1, unary<std::asinh>},
    {"acosh", 1, unary<std::acosh>},
    {"atanh", 1, unary<std::atanh>},
    {"erf", 1, unary<std::erf>},
    {"erfc", 1, unary<std::erfc>},
    {"lgamma", 1, unary<log_gamma>},
    {"pow", 2, std::pow},
    {"atan2", 2, std::atan2},
    {"fmod", 2, std::fmod},
    {"hypot", 2, std::hypot},
    {"logb", 1, unary<std::logb>},
    {"erfinv", 1, unary<special_erfinv>},
    {"i0", 1, unary<special_i0>},
    {"polygamma", 2, special_polygamma},
    {"igamma", 2, special_igamma},
    {"igammac", 2, special_igammac},
    {"ndtr", 1, unary<special_ndtr>},
    {"expit", 1, unary<special_expit>},
    {"scaled_bessel_i", 2, special_scaled_bessel_i},
    {"erfcx", 1, unary<special_erfcx>},
    {"ndtri", 1, unary<special_ndtri>},
    {"zeta", 2, special_zeta},
});

}  // namespace

std::span<const MathFunction> math_library() { return kLibrary; }

const MathFunction* find_math_function(std::string_view name) {
  const auto* found = std::ranges::find(kLibrary, name, &MathFunction::name);
  return found == kLibrary.end() ? nullptr : found;
}

}  // namespace flambeau
