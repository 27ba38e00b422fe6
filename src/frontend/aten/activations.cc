// Activation functions.
#include <numbers>

#include "frontend/aten/families.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"

namespace flambeau::aten {
namespace {

Expr softplus_of(const Expr& x) { return log1p(exp(x)); }
Expr hard_sigmoid(const Expr& x) { return clamp(x + 3, 0, 6) * (1.0 / 6); }

Results gelu(Builder& b, Args& args) {
  using namespace std::numbers;
  const bool approximate = args.text("approximate", "none") == "tanh";
  return map_self(b, args, [&](const Expr& x) {
    if (!approximate) return x * call("ndtr", {x});
    return 0.5 * x * (1 + tanh((x + 0.044715 * (x * x * x)) * (sqrt2 * inv_sqrtpi)));
  });
}

Tensor exponential_unit(Builder& b, Args& args, double alpha, double scale, double input_scale) {
  return map_self(b, args, [&](const Expr& x) {
    return select(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale));
  });
}

Results elu(Builder& b, Args& args) {
  return exponential_unit(b, args, args.real("alpha", 1), args.real("scale", 1),
                          args.real("input_scale", 1));
}

Results celu(Builder& b, Args& args) {
  return exponential_unit(b, args, args.real("alpha", 1), 1, 1 / args.real("alpha", 1));
}
Results selu(Builder& b, Args& args) {
  return exponential_unit(b, args, 1.6732632423543772, 1.0507009873554805, 1);
}

Results leaky_relu(Builder& b, Args& args) {
  return map_self(b, args, [&](const Expr& x) {
    return select(x > 0, x, x * args.real("negative_slope", 0.01));
  });
}

Results prelu(Builder& b, Args& args) {
  const Tensor x = args.tensor("self"), weight = args.tensor("weight");
  const Tensor slope = x.rank() > 1 ? along(weight, 1, x.rank()) : view_as(b, weight, {});
  return elementwise(b, {x, slope}, Common,
                     [](const Exprs& e) { return select(e[0] > 0, e[0], e[0] * e[1]); });
}

Results hardtanh(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const auto bound = [&](const char* name, int fallback) {
    return Arg{cast(is_float(x.dtype()) ? DType::F64 : DType::Index, args.number(name, fallback))};
  };
  return convert_as("clamp", b,
                    {{"self", {x}}, {"min", bound("min_val", -1)}, {"max", bound("max_val", 1)}});
}

Results threshold(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  return elementwise(b, {x}, Common, [&](const Exprs& e) {
    return select(e[0] <= as(e[0], args.number("threshold")), as(e[0], args.number("value")), e[0]);
  });
}

Results softplus(Builder& b, Args& args) {
  const double beta = args.real("beta", 1), limit = args.real("threshold", 20);
  return map_self(b, args, [&](const Expr& x) {
    return select(x * beta > limit, x, softplus_of(x * beta) / beta);
  });
}

/// `outside(x, lambda)` where |x| > lambda, and zero elsewhere.
Convert shrink(const Binary& outside) {
  return [=](Builder& b, Args& args) {
    return elementwise(
        b, {args.tensor("self"), Operand(args.number("lambd", 0.5))}, Common,
        [&](const Exprs& e) { return select(abs(e[0]) <= e[1], 0, outside(e[0], e[1])); });
  };
}

Results gated_linear_unit(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const int64_t axis = args.axis("dim", x.rank(), -1);
  const Expr half = x.size(axis) / 2;
  b.assume(eq(half * 2, x.size(axis)), "expected an even size", {x.size(axis)}, "{}");
  return elementwise(b, {slice(x, axis, 0, half), slice(x, axis, half, half)}, Common,
                     [](const Exprs& e) { return e[0] * sigmoid(e[1]); });
}

}  // namespace

Converters activations() {
  using E = const Expr&;
  return {
      {"relu", unary(Common, relu)},
      {"relu6", unary(Common, [](E x) { return clamp(x, 0, 6); })},
      {"sigmoid special_expit", unary(Floating, sigmoid)},
      {"silu", unary(Floating, [](E x) { return x * sigmoid(x); })},
      {"mish", unary(Floating, [](E x) { return x * tanh(softplus_of(x)); })},
      {"hardsigmoid", unary(Floating, hard_sigmoid)},
      {"hardswish", unary(Floating, [](E x) { return x * hard_sigmoid(x); })},
      {"log_sigmoid", unary(Floating, log_sigmoid)},
      {"gelu", gelu},
      {"elu", elu},
      {"celu", celu},
      {"selu", selu},
      {"leaky_relu", leaky_relu},
      {"prelu", prelu},
      {"hardtanh", hardtanh},
      {"threshold", threshold},
      {"softplus", softplus},
      {"hardshrink", shrink([](E x, E) { return x; })},
      {"softshrink", shrink([](E x, E lambda) { return x - copy_sign(lambda, x); })},
      {"glu", gated_linear_unit},
  };
}

}  // namespace flambeau::aten
