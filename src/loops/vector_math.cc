#include "loops/vector_math.h"

#include <map>

#include "loops/maths/functions.h"

namespace flambeau {

// A weight below 1e-30 becomes zero: the largest weight is 1, and subnormal products are slow.
Expr softmax_weight(const Expr& x) {
  if (x.type() != DType::F32) return exp(x);
  const Expr vanishes = x < -69;
  return select(vanishes, 0, maths::moderate_exp(select(vanishes, 0, x)));
}

std::optional<InlineCall> inline_call(const Expr& call) {
  static const std::map<std::string, InlineCall (*)(const Expr&)> kOfOne{
      {"exp", maths::exp},     {"exp2", maths::exp2},     {"expm1", maths::expm1},
      {"expit", maths::expit}, {"sinh", maths::sinh},     {"cosh", maths::cosh},
      {"tanh", maths::tanh},   {"erf", maths::erf},       {"erfc", maths::erfc},
      {"ndtr", maths::ndtr},   {"log", maths::log},       {"log2", maths::log2},
      {"log10", maths::log10}, {"log1p", maths::log1p},   {"asinh", maths::asinh},
      {"acosh", maths::acosh}, {"atanh", maths::atanh},   {"lgamma", maths::lgamma},
      {"logb", maths::logb},   {"erfinv", maths::erfinv}, {"sin", maths::sin},
      {"cos", maths::cos},     {"tan", maths::tan},       {"asin", maths::asin},
      {"acos", maths::acos},   {"atan", maths::atan}};
  static const std::map<std::string, InlineCall (*)(const Expr&, const Expr&)> kOfTwo{
      {"pow", maths::pow},
      {"atan2", maths::atan2},
      {"hypot", maths::hypot},
      {"fmod", maths::fmod},
      {"polygamma", maths::polygamma}};
  InlineCall found{call, false};
  if (kOfOne.contains(call->name)) found = kOfOne.at(call->name)(call.arg(0));
  if (kOfTwo.contains(call->name)) found = kOfTwo.at(call->name)(call.arg(0), call.arg(1));
  return refuted(found.holds) ? std::nullopt : std::optional(found);
}

}  // namespace flambeau
