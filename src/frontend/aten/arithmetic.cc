// Arithmetic, comparisons and logic.
#include "frontend/aten/checks.h"
#include "frontend/aten/families.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"

namespace flambeau::aten {
namespace {

/// `function(self, other, alpha)`
Convert scaled(const std::function<Expr(const Expr&, const Expr&, const Expr&)>& function) {
  return [=](Builder& b, Args& args) {
    return elementwise(
        b, {args.operand("self"), args.operand("other")}, Common,
        [&](const Exprs& x) { return function(x[0], x[1], as(x[0], args.number("alpha", 1))); });
  };
}

/// If the second operand has one element, it is not rounded to a half type first.
Tensor by_scalar_or_tensor(Builder& b, const OperandList& in, DType dtype,
                           const Formula& function) {
  if (!is_half(dtype) || !element_count(in[1].tensor.shape()).is(1)) {
    return elementwise(b, in, dtype, function);
  }
  return cast(dtype, elementwise(b, {cast(dtype, in[0].tensor), in[1]}, DType::F32, function));
}

Results multiply(Builder& b, Args& args) {
  const OperandList in{args.operand("self"), args.operand("other")};
  return by_scalar_or_tensor(b, in, result_type(in), [](const Exprs& x) { return x[0] * x[1]; });
}

Expr signs_differ(const Expr& rest, const Expr& divisor) {
  return ne(rest, 0) && ne(rest < 0, divisor < 0);
}

Expr truncated_rest(const Expr& a, const Expr& n) {
  if (is_float(a.type())) return call("fmod", {a, n});
  return select(signs_differ(a % n, a), a % n - n, a % n);
}

Expr floored_rest(const Expr& a, const Expr& n) {
  if (!is_float(a.type())) return a % n;
  const Expr rest = truncated_rest(a, n);
  return select(signs_differ(rest, n), rest + n, rest);
}

Expr truncated_quotient(const Expr& a, const Expr& n) {
  return is_float(a.type()) ? trunc(a / n) : select(signs_differ(a % n, a), a / n + 1, a / n);
}

// Computed from the remainder, since a / n may round up to a whole number.
Expr floored_quotient(const Expr& a, const Expr& n) {
  if (!is_float(a.type())) return a / n;
  const Expr rest = truncated_rest(a, n);
  const Expr quotient = (a - rest) / n - as(a, signs_differ(rest, n));
  const Expr whole = floor(quotient) + as(a, quotient - floor(quotient) > 0.5);
  return select(eq(n, 0), a / n, select(eq(quotient, 0), copy_sign(quotient, a / n), whole));
}

OperandList dividend_and_divisor(Builder& b, Args& args) {
  OperandList in{args.operand("self"), args.operand("other")};
  if (!is_float(result_type(in))) {
    check_all(b, elementwise(b, in, Common, [](const Exprs& x) { return ne(x[1], 0); }),
              "integer division by zero");
  }
  return in;
}

Convert remainder(const Binary& function) {
  return [=](Builder& b, Args& args) {
    return elementwise(b, dividend_and_divisor(b, args), Common,
                       [&](const Exprs& x) { return function(x[0], x[1]); });
  };
}

Tensor divide_rounding(Builder& b, Args& args, const std::string& mode) {
  const OperandList in = dividend_and_divisor(b, args);
  const DType dtype = result_type(in);
  return by_scalar_or_tensor(b, in, dtype, [&](const Exprs& x) {
    if (mode == "floor") return floored_quotient(x[0], x[1]);
    const bool rounds_first = is_half(dtype) && !element_count(in[1].tensor.shape()).is(1);
    return rounds_first ? trunc(widen(cast(dtype, x[0] / x[1]))) : truncated_quotient(x[0], x[1]);
  });
}

Results divide(Builder& b, Args& args) {
  if (args.has("rounding_mode")) return divide_rounding(b, args, args.text("rounding_mode"));
  const OperandList in{args.operand("self"), args.operand("other")};
  return by_scalar_or_tensor(b, in, floating(result_type(in)),
                             [](const Exprs& x) { return x[0] / x[1]; });
}

Expr integer_power(const Expr& base, const Expr& exponent) {
  Expr result = as(base, 1), factor = base;
  const int64_t bits = 8 * size_of(base.type());
  for (int64_t bit = 0; bit < bits && !(exponent >> bit).is(0); ++bit, factor = factor * factor) {
    result = select(is_nonzero((exponent >> bit) & 1), result * factor, result);
  }
  return select(exponent < 0 && ne(abs(base), 1), 0, result);
}

Tensor raise(Builder& b, Args& args, bool is_wide) {
  const OperandList in{args.operand("self"), args.operand("exponent")};
  return elementwise(b, in, is_wide ? widest(result_type(in)) : result_type(in),
                     [&](const Exprs& x) {
                       if (is_whole(x[0].type())) return integer_power(x[0], x[1]);
                       const std::optional<double> known =
                           imag(x[1]).as_real() == 0 ? real(x[1]).as_real() : std::nullopt;
                       return known && in[1].is_number ? power(x[0], *known) : call("pow", x);
                     });
}

Results clamp_between(Builder& b, Args& args) {
  OperandList in{args.tensor("self")};
  for (const char* name : {"min", "max"}) {
    if (args.has(name)) in.push_back(args.operand(name));
  }
  // A scalar bound outside the range of an integer dtype saturates, rather than wrapping around.
  const DType dtype = result_type(in);
  for (Operand& bound : in) {
    if (!bound.is_number || !is_integer(dtype) || !is_integer(bound.tensor.dtype())) continue;
    bound = Operand(clamp(bound.tensor.element(), lowest_integer(dtype), highest_integer(dtype)));
  }
  return elementwise(b, in, dtype, [&](const Exprs& x) {
    const Expr raised = args.has("min") ? max(x[0], x[1]) : x[0];
    return args.has("max") ? min(raised, x.back()) : raised;
  });
}

Tensor choose(Builder& b, const Tensor& condition, const Operand& yes, const Operand& no,
              DType dtype) {
  return zip(b, {cast(DType::Bool, condition), cast(dtype, yes.tensor), cast(dtype, no.tensor)},
             [](const Exprs& x) { return select(x[0], x[1], x[2]); });
}

Results where(Builder& b, Args& args) {
  if (!args.has("self")) {
    return convert_as("nonzero_numpy", b, {{"self", {args.tensor("condition")}}});
  }
  const OperandList in{args.operand("self"), args.operand("other")};
  return choose(b, args.tensor("condition"), in[0], in[1], args.dtype().value_or(result_type(in)));
}

Results masked_fill(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  return choose(b, args.tensor("mask"), args.operand("value"), x, x.dtype());
}

Results lerp(Builder& b, Args& args) {
  const OperandList in{args.tensor("self"), args.tensor("end"), args.operand("weight")};
  return elementwise(b, in, Common, [&](const Exprs& x) {
    const Expr weight = in[2].is_number ? as(x[0], in[2].tensor.element()) : x[2];
    return select(abs(weight) < 0.5, fma(weight, x[1] - x[0], x[0]),
                  fma(weight - 1, x[1] - x[0], x[1]));
  });
}

/// `self + function(value * tensor1, tensor2)`
Convert add_combined(const Binary& function) {
  return [=](Builder& b, Args& args) {
    return elementwise(b, {args.tensor("self"), args.tensor("tensor1"), args.tensor("tensor2")},
                       Common, [&](const Exprs& x) {
                         return x[0] + function(as(x[0], args.number("value", 1)) * x[1], x[2]);
                       });
  };
}

Results is_close(Builder& b, Args& args) {
  const double rtol = args.real("rtol", 1e-5), atol = args.real("atol", 1e-8);
  const bool equal_nan = args.flag("equal_nan");
  const OperandList in{args.tensor("self"), args.tensor("other")};
  const auto rounded = [dtype = floating(result_type(in))](const Expr& e) {
    return is_complex(dtype) ? e : widen(cast(dtype, e));
  };
  return elementwise(b, in, Common, [&](const Exprs& x) {
    const Expr error = abs(rounded(rounded(x[0]) - rounded(x[1])));
    const Expr allowed = rounded(rounded(abs(rounded(x[1]) * rtol)) + atol);
    return eq(x[0], x[1]) || (error <= allowed && !is_inf(error)) ||
           (equal_nan && is_nan(x[0]) && is_nan(x[1]));
  });
}

Convert logical(const Binary& function) {
  return [=](Builder& b, Args& args) {
    return zip(b, {args.tensor("self"), args.tensor("other")},
               [&](const Exprs& x) { return function(is_nonzero(x[0]), is_nonzero(x[1])); });
  };
}

/// Euclid's algorithm takes at most 1.44 steps for each bit.
Tensor greatest_divisor(Builder& b, const Tensors& pair) {
  const Tensors start = mapped(pair, [](const Tensor& x) { return transform(x, abs); });
  Builder body(&b);
  body.parameter({DType::I64, {}});
  const Value x = body.parameter({pair[0].dtype(), pair[0].shape()}), y = body.parameter(x.type());
  const Tensor larger(x.shape(), select(eq(y.element(), 0), x.element(), y.element()));
  const Tensor rest = body.emit(Tensor(x.shape(), x.element() % y.element()));
  const Tensor unfinished = reduce(Combiner::Max, transform(rest, is_nonzero), every_axis(x));
  const Function step = body.finish({cast(DType::I64, reshape(unfinished, {})), larger, rest});
  return b.emit_all(Loop{symbol("step"), 12 * size_of(x.dtype()), /*conditional=*/true},
                    joined({full({}, cast(DType::I64, 1))}, start), {step})[1];
}

Tensors integer_pair(Builder& b, Args& args) {
  const DType dtype = result_type({args.tensor("self"), args.tensor("other")});
  return broadcast(b, {cast(dtype, args.tensor("self")), cast(dtype, args.tensor("other"))});
}

Results least_multiple(Builder& b, Args& args) {
  const Tensors pair = integer_pair(b, args);
  return zip(b, joined(pair, {greatest_divisor(b, pair)}),
             [](const Exprs& x) { return abs(x[0] / x[2] * x[1]); });
}

}  // namespace

Converters arithmetic() {
  using E = const Expr&;
  return {
      {"add", scaled([](E x, E y, E alpha) { return x + alpha * y; })},
      {"sub subtract", scaled([](E x, E y, E alpha) { return x - alpha * y; })},
      {"rsub", scaled([](E x, E y, E alpha) { return y - alpha * x; })},
      {"mul multiply", multiply},
      {"div divide true_divide", divide},
      {"floor_divide", [](Builder& b, Args& args) { return divide_rounding(b, args, "floor"); }},
      {"remainder", remainder(floored_rest)},
      {"fmod", remainder(truncated_rest)},
      {"pow", [](Builder& b, Args& args) { return raise(b, args, /*is_wide=*/false); }},
      {"float_power", [](Builder& b, Args& args) { return raise(b, args, /*is_wide=*/true); }},
      {"gcd", [](Builder& b, Args& args) { return greatest_divisor(b, integer_pair(b, args)); }},
      {"lcm", least_multiple},
      {"neg negative", unary(Common, std::negate())},
      {"abs absolute", unary(Common, abs)},
      {"sign sgn", unary(Common, sign_of)},
      {"square",
       [](Builder& b, Args& args) {
         return convert_as("pow", b, {{"self", {args.tensor("self")}}, {"exponent", {Expr(2)}}});
       }},
      {"maximum", binary(Common, max)},
      {"minimum", binary(Common, min)},
      {"fmax", binary(Common, [](E x, E y) { return select(is_nan(x) || y > x, y, x); })},
      {"fmin", binary(Common, [](E x, E y) { return select(is_nan(x) || y < x, y, x); })},
      {"clamp clip clamp_min clamp_max", clamp_between},
      {"heaviside",
       [](Builder& b, Args& args) {
         return elementwise(
             b, {args.tensor("self"), args.tensor("values")}, Common,
             [](const Exprs& x) { return select(eq(x[0], 0), x[1], as(x[0], x[0] > 0)); });
       }},
      {"where", where},
      {"masked_fill", masked_fill},
      {"lerp", lerp},
      {"addcmul", add_combined(std::multiplies())},
      {"addcdiv", add_combined(std::divides())},

      {"eq", binary(Common, eq)},
      {"ne not_equal", binary(Common, ne)},
      {"lt less", binary(Common, std::less())},
      {"le less_equal", binary(Common, std::less_equal())},
      {"gt greater", binary(Common, std::greater())},
      {"ge greater_equal", binary(Common, std::greater_equal())},
      {"isclose", is_close},
      {"isnan", unary(Common, is_nan)},
      {"isinf", unary(Common, is_inf)},
      {"isposinf", unary(Common, [](E x) { return is_inf(x) && x > 0; })},
      {"isneginf", unary(Common, [](E x) { return is_inf(x) && x < 0; })},
      {"isfinite", unary(Common, [](E x) { return !is_inf(x) && !is_nan(x); })},
      {"isreal", unary(Common, [](E x) { return eq(imag(x), 0); })},
      {"signbit", unary(Common, sign_bit)},

      {"logical_and", logical(std::bit_and())},
      {"logical_or", logical(std::bit_or())},
      {"logical_xor", logical(std::bit_xor())},
      {"logical_not", unary(Common, [](E x) { return eq(x, 0); })},
      {"bitwise_and __and__", binary(Common, std::bit_and())},
      {"bitwise_or __or__", binary(Common, std::bit_or())},
      {"bitwise_xor __xor__", binary(Common, std::bit_xor())},
      {"bitwise_not",
       [](Builder&, Args& args) { return transform(args.tensor("self"), std::logical_not()); }},
      {"bitwise_left_shift __lshift__", binary(Common, [](E x, E y) { return x << y; })},
      {"bitwise_right_shift __rshift__", binary(Common, [](E x, E y) { return x >> y; })},
  };
}

}  // namespace flambeau::aten
