// Arithmetic, comparisons, activations and casts.
#include "frontend/aten/support/scalars.h"
#include "frontend/onnx/ops/families.h"

namespace flambeau::onnx {
namespace {

using aten::Common;

/// A scalar constant becomes a literal, unless the result is one float. That is usually a layer's
/// own scale, and as a literal it would keep layers from sharing their kernels.
Tensors with_literals(Operation& op, const Tensors& in) {
  const auto is_one_float = [](const Tensor& x) {
    return is_float(x.dtype()) && element_count(x.shape()).is(1);
  };
  if (std::ranges::all_of(in, is_one_float)) return in;
  return mapped(in, [&](const Tensor& x) { return op.inlined(x); });
}

Tensor fold_inputs(Operation& op, const char* name, const GivenArgs& more = {}) {
  const Tensors in = with_literals(op, op.tensors());
  Tensor result = in[0];
  for (size_t i = 1; i < in.size(); ++i) {
    if (i > 1) result = op.b.emit(result);
    result = op.aten(name, joined({{"self", result}, {"other", in[i]}}, more));
  }
  return result;
}

Convert variadic(const char* name) {
  return [=](Operation& op) { return fold_inputs(op, name); };
}

Tensor of_two(Operation& op, const char* name, const GivenArgs& more = {}) {
  require(op.input_count() == 2, "expected two inputs");
  return fold_inputs(op, name, more);
}

Convert binary(const char* name) {
  return [=](Operation& op) { return of_two(op, name); };
}

/// `attributes` are floats: the name in ONNX, the name in ATen, and ONNX's default.
using RealAttributes = std::vector<std::tuple<const char*, const char*, float>>;

Convert unary(const char* name, const RealAttributes& attributes = {}) {
  return [=](Operation& op) {
    const Tensor x = op.tensor(0);
    GivenArgs args{{"self", x}};
    for (const auto& [ours, theirs, usual] : attributes) {
      args.emplace_back(theirs, op.real(ours, usual));
    }
    const Tensor y = op.aten(name, args);
    return y.dtype() == DType::Bool ? y : cast(x.dtype(), y);
  };
}

/// For an operator that ATen lacks.
Convert formula(const std::function<Expr(Operation&, const Expr&)>& function) {
  return [=](Operation& op) {
    return aten::elementwise(op.b, {op.tensor(0)}, Common,
                             [&](const Exprs& x) { return function(op, x[0]); });
  };
}

Expr hard_sigmoid(const Expr& x, double alpha, double beta) {
  return clamp(x * alpha + beta, 0, 1);
}
Expr soft_sign(const Expr& x) { return x / (1 + abs(x)); }
Expr above(const Expr& x, double threshold) { return select(x > threshold, x, 0); }
Expr swish(const Expr& x, double alpha) { return x * aten::sigmoid(x * alpha); }

Outputs divide(Operation& op) {
  return of_two(
      op, "div",
      is_float(op.tensor(0).dtype()) ? GivenArgs() : GivenArgs{{"rounding_mode", "trunc"}});
}

Outputs power(Operation& op) {
  const Tensor x = op.tensor(0), y = op.inlined(op.tensor(1));
  // As a float32, a large integer might change from odd to even.
  const bool fits = is_float(y.dtype()) || std::abs(y.element().as_real().value_or(1e9)) < 1e7;
  const DType working = is_float(x.dtype())   ? (fits ? widened(x.dtype()) : DType::F64)
                        : is_float(y.dtype()) ? DType::F64
                                              : x.dtype();
  const Tensor base = aten::at_least(y.rank(), cast(working, x));
  const std::optional<double> known =
      element_count(y.shape()).is(1) && is_float(working) ? y.element().as_real() : std::nullopt;
  return cast(x.dtype(),
              op.aten("pow", {{"self", base},
                              {"exponent", known ? Given(*known) : Given(cast(working, y))}}));
}

Outputs clip(Operation& op) {
  const Tensor x = op.tensor(0);
  const auto bound = [&](const char* name, int64_t input) -> Given {
    if (op.has(name)) return op.real(name, 0);
    if (!op.has(input)) return std::optional<Tensor>();
    return alike({x, full({}, op.scalar(input))})[1];
  };
  return cast(x.dtype(),
              op.aten("clamp", {{"self", x}, {"min", bound("min", 1)}, {"max", bound("max", 2)}}));
}

Outputs where(Operation& op) {
  const Tensors in = alike({op.tensor(1), op.tensor(2)});
  return op.aten("where", {{"condition", op.inlined(op.tensor(0))},
                           {"self", op.inlined(in[0])},
                           {"other", op.inlined(in[1])}});
}

Tensor convert_to(Operation& op, DType dtype) {
  op.ignore("round_mode");  // It is only for float8e8m0.
  const Tensor x = op.tensor(0);
  if (!op.flag("saturate", true) || !is_float8(dtype)) return cast(dtype, x);
  return transform(cast(DType::F32, x), [&](const Expr& e) {
    return cast(dtype, clamp(e, lowest_value(dtype), highest_value(dtype)));
  });
}

Outputs reinterpret(Operation& op) {
  const DType dtype = op.dtype("to");
  const auto as_bits = [](DType t) { return t == DType::Bool ? DType::U8 : t; };
  return transform(op.tensor(0), [&](const Expr& e) {
    return cast(dtype, bitcast(as_bits(dtype), cast(as_bits(e.type()), e)));
  });
}

Tensor gelu(Operation& op, const Tensor& x, bool approximates) {
  return op.aten("gelu", {{"self", x}, {"approximate", approximates ? "tanh" : "none"}});
}

Tensor gelu_as_asked(Operation& op, const Tensor& x) {
  return gelu(op, x, op.choice("approximate", {"none", "tanh"}) == 1);
}

Convert gated(const std::function<Tensor(Operation&, const Tensor&)>& gate) {
  return [=](Operation& op) {
    const Tensor x = op.tensors().at(0);
    return cast(x.dtype(), times(op, gate(op, widen(x)),
                                 aten::with_shape(op.b, widen(op.tensor(1)), x.shape())));
  };
}

Outputs dropout(Operation& op) {
  op.ignore("ratio", "seed");
  op.input(1);
  if (op.has(2) && op.integer(2) != 0) refuse({"a model for inference", "training_mode=1"});
  const Tensor x = op.tensor(0);
  return Tensors{x, full(x.shape(), cast(op.opset() < 10 ? x.dtype() : DType::Bool, 1))};
}

}  // namespace

aten::Unary named_activation(Builder& b, const std::string& name,
                             const std::function<double(int, double)>& take) {
  using E = const Expr&;
  std::string key = name;
  std::ranges::transform(key, key.begin(), [](unsigned char c) { return std::tolower(c); });
  const auto by_aten = [&b](const char* op, const GivenArgs& more) -> aten::Unary {
    return [=, &b](E x) {
      return aten_result(b, op, joined({{"self", Tensor({}, x)}}, more)).element();
    };
  };
  for (const char* plain : {"relu", "tanh", "sigmoid", "softplus"}) {
    if (key == plain) return by_aten(plain, {});
  }
  if (key == "softsign") return soft_sign;
  if (key == "leakyrelu") return by_aten("leaky_relu", {{"negative_slope", take(0, 0.01F)}});
  if (key == "elu") return by_aten("elu", {{"alpha", take(0, 1)}});
  if (key == "thresholdedrelu") return [alpha = take(0, 1)](E x) { return above(x, alpha); };
  const bool is_hard = key == "hardsigmoid";
  const double alpha = take(0, is_hard ? 0.2F : 1), beta = take(1, is_hard ? 0.5 : 0);
  if (is_hard) return [=](E x) { return hard_sigmoid(x, alpha, beta); };
  if (key == "affine") return [=](E x) { return x * alpha + beta; };
  if (key == "clip") return [=](E x) { return clamp(x, alpha, beta); };
  if (key == "scaledtanh") return [=](E x) { return aten::tanh(x * beta) * alpha; };
  refuse({"an activation that ONNX defines", name});
}

Converters elementwise() {
  using E = const Expr&;
  using O = Operation&;
  return {
      {"Add", binary("add")},
      {"Sub", binary("sub")},
      {"Mul", binary("mul")},
      {"Div", divide},
      {"Mod", [](O op) { return of_two(op, op.flag("fmod") ? "fmod" : "remainder"); }},
      {"Pow", power},
      {"Sum", variadic("add")},
      {"Mean",
       [](O op) {
         return op.aten("div", {{"self", fold_inputs(op, "add")}, {"other", op.input_count()}});
       }},
      {"Max", variadic("maximum")},
      {"Min", variadic("minimum")},
      {"Clip", clip},
      {"Where", where},

      {"Equal", binary("eq")},
      {"Less", binary("lt")},
      {"LessOrEqual", binary("le")},
      {"Greater", binary("gt")},
      {"GreaterOrEqual", binary("ge")},
      {"IsNaN", unary("isnan")},
      {"IsInf", formula([](O op, E x) {
         return aten::is_inf(x) &&
                select(x > 0, op.flag("detect_positive", true), op.flag("detect_negative", true));
       })},
      {"And", binary("logical_and")},
      {"Or", binary("logical_or")},
      {"Xor", binary("logical_xor")},
      {"Not BitwiseNot", unary("bitwise_not")},
      {"BitwiseAnd", binary("bitwise_and")},
      {"BitwiseOr", binary("bitwise_or")},
      {"BitwiseXor", binary("bitwise_xor")},
      {"BitShift",
       [](O op) {
         return of_two(
             op, op.choice("direction", {"LEFT", "RIGHT"}) == 0 ? "__lshift__" : "__rshift__");
       }},

      {"Abs", unary("abs")},
      {"Neg", unary("neg")},
      {"Sign", formula([](O, E x) { return select(is_nan(x), x, aten::sign_of(x)); })},
      {"Floor", unary("floor")},
      {"Ceil", unary("ceil")},
      {"Round", unary("round")},
      {"Reciprocal", unary("reciprocal")},
      {"Sqrt", unary("sqrt")},
      {"Exp", unary("exp")},
      {"Expm1", unary("expm1")},
      {"Log", unary("log")},
      {"Log1p", unary("log1p")},
      {"Erf", unary("erf")},
      {"Sin", unary("sin")},
      {"Cos", unary("cos")},
      {"Tan", unary("tan")},
      {"Asin", unary("asin")},
      {"Acos", unary("acos")},
      {"Atan", unary("atan")},
      {"Sinh", unary("sinh")},
      {"Cosh", unary("cosh")},
      {"Tanh", unary("tanh")},
      {"Asinh", unary("asinh")},
      {"Acosh", unary("acosh")},
      {"Atanh", unary("atanh")},

      {"Relu", unary("relu")},
      {"Sigmoid", unary("sigmoid")},
      {"Softplus", unary("softplus")},
      {"Mish", unary("mish")},
      {"HardSwish", unary("hardswish")},
      {"LeakyRelu", unary("leaky_relu", {{"alpha", "negative_slope", 0.01F}})},
      {"Elu", unary("elu", {{"alpha", "alpha", 1}})},
      {"Celu", unary("celu", {{"alpha", "alpha", 1}})},
      {"Selu", unary("elu", {{"alpha", "alpha", 1.67326324F}, {"gamma", "scale", 1.05070099F}})},
      {"Softsign", formula([](O, E x) { return soft_sign(x); })},
      {"HardSigmoid", formula([](O op, E x) {
         return hard_sigmoid(x, op.real("alpha", 0.2F), op.real("beta", 0.5));
       })},
      {"ThresholdedRelu", formula([](O op, E x) { return above(x, op.real("alpha", 1)); })},
      {"Swish", formula([](O op, E x) { return swish(x, op.real("alpha", 1)); })},
      {"ms.QuickGelu", formula([](O op, E x) { return swish(x, op.real("alpha", 1.702F)); })},
      {"Shrink", formula([](O op, E given) {
         const Expr x = cast(is_float(given.type()) ? given.type() : DType::F64, given);
         return select(abs(x) > op.real("lambd", 0.5), x - aten::sign_of(x) * op.real("bias", 0),
                       0);
       })},
      {"PRelu",
       [](O op) {
         const Tensor x = op.tensors().at(0),
                      slope = aten::broadcast_to(op.b, op.tensor(1), x.shape());
         return aten::elementwise(op.b, {x, slope}, Common, [](const Exprs& e) {
           return select(e[0] < 0, e[0] * e[1], e[0]);
         });
       },
       7},
      {"Gelu ms.Gelu", [](O op) { return gelu_as_asked(op, op.tensor(0)); }},
      {"ms.BiasGelu", [](O op) { return gelu(op, plus(op, op.tensor(0), op.tensor(1)), false); }},
      {"ms.FastGelu", [](O op) { return gelu(op, plus(op, op.tensor(0), op.optional(1)), true); }},
      {"GeGLU", gated(gelu_as_asked)},
      {"SwiGLU", gated([](O op, const Tensor& x) { return op.as("Swish", {x}); })},

      {"Cast", [](O op) { return convert_to(op, op.dtype("to")); }},
      {"CastLike", [](O op) { return convert_to(op, op.tensor(1).dtype()); }},
      {"BitCast", reinterpret},
      {"Dropout", dropout, 7},
  };
}

}  // namespace flambeau::onnx
