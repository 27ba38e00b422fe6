// Reductions, running totals and losses.
#include "frontend/aten/support/scalars.h"
#include "frontend/aten/support/statistics.h"
#include "frontend/onnx/ops/families.h"

namespace flambeau::onnx {
namespace {

/// It keeps its axes, with size one.
using Reduction = std::function<Tensor(Operation&, const Tensor&, const Ints& axes)>;

Convert reducing(const Reduction& reduction) {
  return [=](Operation& op) {
    const Tensor x = op.tensor(0);
    Ints axes = op.axes("axes", 1, x.rank());
    if (!op.flag("noop_with_empty_axes") && axes.empty()) axes = aten::every_axis(x);
    std::ranges::sort(axes);
    const Tensor y = cast(x.dtype(), reduction(op, x, axes));
    return op.flag("keepdims", true) ? y : squeeze(y, axes);
  };
}

/// With no elements the result is the combiner's identity, where ATen would refuse.
Convert combining(Combiner combiner, const aten::Unary& before = std::identity()) {
  return reducing([=](Operation&, const Tensor& x, const Ints& axes) {
    return reduce(combiner, transform(widen(x), before), axes);
  });
}

Tensor as_floats(const Tensor& x) { return is_float(x.dtype()) ? x : cast(DType::F64, x); }

/// ONNX leaves the mean of no elements open, and ONNX Runtime gives zero.
Tensor mean_or_zero(Operation& /*op*/, const Tensor& x, const Ints& axes) {
  const Expr is_empty = eq(element_count(picked(x.shape(), axes)), 0);
  return transform(mean(as_floats(x), axes), [&](const Expr& e) { return select(is_empty, 0, e); });
}

Tensor log_sum_exp(Operation& op, const Tensor& x, const Ints& axes) {
  return axes.empty()
             ? x
             : op.aten("logsumexp", {{"self", as_floats(x)}, {"dim", axes}, {"keepdim", true}});
}

Convert place_of_extreme(const char* name) {
  return [=](Operation& op) {
    const Tensor x = op.tensor(0);
    const int64_t axis = op.axis("axis", x.rank(), 0);
    const bool takes_last = op.flag("select_last_index");
    const Tensor places = op.aten(name, {{"self", takes_last ? flip(x, {axis}) : x},
                                         {"dim", axis},
                                         {"keepdim", op.flag("keepdims", true)}});
    return transform(places, [&](const Expr& i) {
      return takes_last ? cast(DType::I64, x.size(axis) - 1) - i : i;
    });
  };
}

Convert running(const char* name, Combiner combiner) {
  return [=](Operation& op) {
    const Tensor given = op.tensor(0);
    const int64_t axis = checked_axis(op.integer(1), given.rank());
    const Ints reversed = op.flag("reverse") ? Ints{axis} : Ints();
    const Tensor x = flip(given, reversed);
    const Tensor shifted = compute(x.shape(), [&](const Index& i) {
      return read_or(x, with(i, axis, i[axis] - (op.flag("exclusive") ? 1 : 0)),
                     identity(combiner, widened(x.dtype())));
    });
    return flip(op.aten(name, {{"self", shifted}, {"dim", axis}, {"dtype", x.dtype()}}), reversed);
  };
}

Tensor likelihood_loss(Operation& op, const Tensor& log_shares) {
  const Tensor targets =
      aten::with_shape(op.b, cast(DType::I64, op.tensor(1)), without(log_shares.shape(), 1));
  std::optional<Tensor> weights = op.optional(2);
  if (weights) weights = aten::with_shape(op.b, *weights, {log_shares.size(1)});
  return op.aten(
      "nll_loss_nd",
      {{"self", log_shares},
       {"target", targets},
       {"weight", weights},
       {"reduction", std::array{1, 0, 2}[op.choice("reduction", {"mean", "none", "sum"})]},
       {"ignore_index", op.integer("ignore_index", -(1 << 30))}});
}

Outputs cross_entropy(Operation& op) {
  const Tensor log_shares =
      op.b.emit(op.aten("log_softmax", {{"self", op.tensor(0, 2)}, {"dim", 1}}));
  return Tensors{likelihood_loss(op, log_shares), log_shares};
}

}  // namespace

Converters reductions() {
  using enum Combiner;
  using O = Operation&;
  using T = const Tensor&;
  using A = const Ints&;
  return {
      {"ReduceSum", combining(Sum)},
      {"ReduceProd", combining(Product)},
      {"ReduceMax", combining(Max)},
      {"ReduceMin", combining(Min)},
      {"ReduceL1", combining(Sum, abs)},
      {"ReduceSumSquare", combining(Sum, aten::square)},
      {"ReduceMean", reducing(mean_or_zero)},
      {"ReduceL2",
       reducing([](O, T x, A axes) { return aten::vector_norm(as_floats(x), axes, 2); })},
      {"ReduceLogSum",
       reducing([](O, T x, A axes) { return transform(aten::sum(as_floats(x), axes), log); })},
      {"ReduceLogSumExp", reducing(log_sum_exp)},
      {"ArgMax", place_of_extreme("argmax")},
      {"ArgMin", place_of_extreme("argmin")},
      {"CumSum", running("cumsum", Sum)},
      {"CumProd", running("cumprod", Product)},
      {"LogCumSumExp",
       [](O op) {
         return op.aten("logcumsumexp",
                        {{"self", op.tensor(0, 1)}, {"dim", op.integer("axis", 0)}});
       }},
      {"NegativeLogLikelihoodLoss", [](O op) { return likelihood_loss(op, op.tensor(0, 2)); }},
      {"SoftmaxCrossEntropyLoss", cross_entropy},
  };
}

}  // namespace flambeau::onnx
