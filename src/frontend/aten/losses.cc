// Loss functions.
#include <numbers>

#include "frontend/aten/families.h"
#include "frontend/aten/products.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"
#include "frontend/aten/support/statistics.h"

namespace flambeau::aten {
namespace {

constexpr int64_t kNone = 0, kMean = 1, kSum = 2;

/// Applies the argument `reduction`. With `weights`, a mean divides by their sum.
Tensor reduced(Builder& b, Args& args, const Tensor& losses, DType dtype,
               const std::optional<Tensor>& weights = std::nullopt) {
  const int64_t how = args.integer("reduction", kMean);
  if (how == kNone) return cast(dtype, losses);
  const auto total = [&](const Tensor& x) {
    return sum(b.emit(x), every_axis(x))(Index(x.rank()));
  };
  const Expr count =
      weights ? total(*weights) : cast(widened(losses.dtype()), element_count(losses.shape()));
  return {{}, cast(dtype, how == kMean ? total(losses) / count : total(losses))};
}

/// An elementwise loss of the named tensors. A tensor that is not given counts as all ones.
Convert pointwise(const std::vector<std::string>& names,
                  const std::function<Expr(Args&, const Exprs&)>& loss) {
  return [=](Builder& b, Args& args) {
    const OperandList in = mapped(names, [&](const std::string& name) {
      return args.has(name) ? args.tensor(name) : Operand(Expr(1));
    });
    const DType dtype = floating(result_type(in));
    return reduced(
        b, args, elementwise(b, in, widened(dtype), [&](const Exprs& x) { return loss(args, x); }),
        real_type(dtype));
  };
}

Expr smooth_l1(Args& args, const Exprs& x) {
  const double beta = args.real("beta", 1);
  const Expr error = abs(x[0] - x[1]);
  return select(error < beta, 0.5 * square(error) / beta, error - 0.5 * beta);
}

Expr huber(Args& args, const Exprs& x) {
  const double delta = args.real("delta", 1);
  const Expr error = abs(x[0] - x[1]);
  return select(error < delta, 0.5 * square(error), delta * (error - 0.5 * delta));
}

Expr kl_divergence(Args& args, const Exprs& x) {
  return args.flag("log_target") ? exp(x[1]) * (x[1] - x[0]) : xlogy(x[1], x[1]) - x[1] * x[0];
}

Expr hinge_embedding(Args& args, const Exprs& x) {
  return select(ne(x[1], 1), max(args.real("margin", 1) - x[0], 0), 0) +
         select(ne(x[1], -1), x[0], 0);
}

/// One binary operation of a loss. As in PyTorch, integers stay in their own type, and may wrap.
Tensor step(Builder& b, const Tensor& x, const Tensor& y, const Binary& function) {
  return elementwise(b, {x, y}, widened(result_type({x, y})),
                     [&](const Exprs& e) { return function(e[0], e[1]); });
}

Results poisson(Builder& b, Args& args) {
  const Tensor input = args.tensor("input"), target = args.tensor("target");
  const double eps = args.real("eps");
  const OperandList in{input, target, step(b, target, input, std::multiplies())};
  const Tensor losses = elementwise(b, in, Floating, [&](const Exprs& x) {
    const Expr loss = args.flag("log_input") ? exp(x[0]) - x[2] : x[0] - x[1] * log(x[0] + eps);
    const Expr stirling = x[1] * log(x[1]) - x[1] + 0.5 * log(2 * std::numbers::pi * x[1]);
    return args.flag("full") ? loss + select(x[1] <= 1, 0, stirling) : loss;
  });
  return reduced(b, args, widen(losses), floating(result_type({input, target})));
}

Results margin_ranking(Builder& b, Args& args) {
  const Tensor first = args.tensor("input1"), second = args.tensor("input2"),
               target = args.tensor("target");
  const Tensor against = step(b, transform(widen(target), std::negate()),
                              step(b, first, second, std::minus()), std::multiplies());
  const Tensor losses = elementwise(b, {against}, Floating, [&](const Exprs& x) {
    return max(x[0] + args.real("margin", 0), 0);
  });
  return reduced(b, args, losses, floating(result_type({first, second, target})));
}

Results binary_cross_entropy(Builder& b, Args& args) {
  for (const char* name : {"self", "target"}) {
    check_all(b,
              transform(widen(args.tensor(name)), [](const Expr& p) { return p >= 0 && p <= 1; }),
              "a probability must lie between 0 and 1");
  }
  return pointwise({"self", "target", "weight"}, [](Args&, const Exprs& x) {
    return ((x[1] - 1) * max(log1p(-x[0]), -100) - x[1] * max(log(x[0]), -100)) * x[2];
  })(b, args);
}

Tensor class_weights(Args& args, const Tensor& x, int64_t axis) {
  return widen(args.optional_tensor("weight").value_or(full({x.size(axis)}, cast(x.dtype(), 1))));
}

/// The negative log-likelihood, with a share `smoothing` of each target spread over all classes.
Tensor likelihood_loss(Builder& b, Args& args, const Tensor& scores, DType dtype) {
  const int64_t axis = scores.rank() == 1 ? 0 : 1;
  const double smoothing = args.real("label_smoothing", 0);
  const Tensor weights = class_weights(args, scores, axis), given = args.tensor("target");
  const Tensor weighted = zip(b, {widen(scores), along(weights, axis, scores.rank())},
                              [](const Exprs& e) { return -e[0] * e[1]; });
  const Expr classes = cast(weights.dtype(), scores.size(axis)),
             ignored = args.number("ignore_index", -100);
  if (is_float(given.dtype())) {
    const Tensor terms = zip(b, {weighted, cast(weighted.dtype(), given)}, [&](const Exprs& e) {
      return e[0] * (e[1] * (1 - smoothing) + smoothing / classes);
    });
    return reduced(b, args, squeeze(sum(terms, {axis}), {axis}), dtype);
  }
  const Tensor targets = view_as(b, given, without(scores.shape(), axis)),
               spread = squeeze(sum(weighted, {axis}), {axis});
  const Expr counts = ne(as_index(targets.element()), ignored);
  const Tensor chosen = checked_positions(
      b, Tensor(targets.shape(), select(counts, targets.element(), 0)), scores.size(axis));
  const Expr picked_loss =
      squeeze(gather_along(weighted, axis, unsqueeze(chosen, axis)), {axis}).element();
  const Expr loss = smoothing == 0
                        ? picked_loss
                        : picked_loss * (1 - smoothing) + spread.element() * (smoothing / classes);
  return reduced(
      b, args, {targets.shape(), select(counts, loss, 0)}, dtype,
      Tensor(targets.shape(), select(counts, take_along(weights, 0, chosen).element(), 0)));
}

Results cross_entropy(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  return likelihood_loss(b, args, b.emit(Softmax{x.rank() == 1 ? 0 : 1, true}, {widen(x)}),
                         x.dtype());
}

/// PyTorch takes the rows in chunks to save memory. Here the scores are stored whole.
Tensor linear_cross_entropy(Builder& b, Args& args, int64_t reduction) {
  args.ignore("batch_chunk_size", "acc_policy", "acc_dtype");
  const Tensor x = args.tensor("input");
  const std::optional<Tensor> bias = args.optional_tensor("linear_bias");
  const Tensor scores = b.emit(linear(b, widen(x), widen(args.tensor("linear_weight")), bias));
  return cast(x.dtype(), convert_with("cross_entropy_loss", b, args,
                                      {{"self", {scores}}, {"reduction", {Expr(reduction)}}})
                             .tensor());
}

/// Its other results are gradients, which are empty unless they are asked for.
Results reduced_linear_cross_entropy(Builder& b, Args& args) {
  args.ignore("allow_retain_graph");
  for (const char* name :
       {"compute_input_grad", "compute_linear_weight_grad", "compute_linear_bias_grad"}) {
    if (args.flag(name)) {
      refuse({"a loss alone", "its gradients too", "export under torch.no_grad()"});
    }
  }
  const Tensor loss =
      linear_cross_entropy(b, args, args.text("reduction", "mean") == "mean" ? kMean : kSum);
  const Expr zero = cast(loss.dtype(), 0);
  return Tensors{loss, full({0, 0}, zero), full({0, 0}, zero), full({0}, zero)};
}

Results cosine_embedding(Builder& b, Args& args) {
  const Tensors in = broadcast(b, promoted({args.tensor("input1"), args.tensor("input2")}));
  const DType dtype = floating(in[0].dtype());
  const int64_t last = in[0].rank() - 1;
  const auto dot = [&](int i, int j) {
    return squeeze(sum(cast(widened(dtype), step(b, in[i], in[j], std::multiplies())), {last}),
                   {last});
  };
  const Tensors terms{dot(0, 1), dot(0, 0), dot(1, 1), cast(DType::F64, args.tensor("target"))};
  const Tensor losses = zip(b, terms, [&](const Exprs& e) {
    const Expr cosine = e[0] / sqrt((e[1] + 1e-12) * (e[2] + 1e-12));
    return select(eq(e[3], 1), 1 - cosine,
                  select(eq(e[3], -1), max(cosine - args.real("margin", 0), 0), 0));
  });
  return reduced(b, args, losses, dtype);
}

Results triplet_margin(Builder& b, Args& args) {
  const auto distance = [&](const char* from, const char* to) -> Tensor {
    return b.emit(convert_as("pairwise_distance", b,
                             {{"x1", {args.tensor(from)}},
                              {"x2", {args.tensor(to)}},
                              {"p", {args.number("p", 2)}},
                              {"eps", {args.number("eps", 1e-6)}}})
                      .tensor());
  };
  const OperandList in{distance("anchor", "positive"), distance("anchor", "negative"),
                       distance(args.flag("swap") ? "positive" : "anchor", "negative")};
  const Tensor losses = elementwise(b, in, Floating, [&](const Exprs& d) {
    return max(args.real("margin", 1) + d[0] - min(d[1], d[2]), 0);
  });
  return reduced(b, args, losses, losses.dtype());
}

Results multi_margin(Builder& b, Args& args) {
  const Tensor x = widen(at_least(2, args.tensor("self"))), given = args.tensor("target");
  const Tensor targets = checked_positions(b, view_as(b, given, {x.size(0)}), x.size(1)),
               weights = take_along(class_weights(args, x, 1), 0, targets);
  const Tensor right = gather_along(x, 1, unsqueeze(targets, 1));
  const Tensor terms = compute(x.shape(), [&](const Index& i) {
    return select(eq(i[1], as_index(targets({i[0]}))), 0,
                  power(max(args.real("margin", 1) - right(i) + x(i), 0), args.real("p", 1)) *
                      weights({i[0]}));
  });
  return reduced(b, args, reshape(mean(terms, {1}), given.rank() == 0 ? Shape() : Shape{x.size(0)}),
                 args.tensor("self").dtype());
}

// Each row lists its classes, up to the first -1.
Results multilabel_margin(Builder& b, Args& args) {
  const Tensor given = args.tensor("self"), x = widen(at_least(2, given)),
               targets = view_as(b, args.tensor("target"), x.shape());
  checked_positions(b, transform(targets, [](const Expr& t) { return t + 1; }), x.size(1) + 1);
  const Tensor listed = b.emit(Scan{Combiner::Min, 1},
                               {transform(targets, [](const Expr& t) { return t >= 0; })}),
               right = gather_along(x, 1, targets);
  const Tensor is_target = b.emit(compute(x.shape(), [&](const Index& i) {
    return reduce_over(Combiner::Max, {x.size(1)}, [&](const Index& k) {
      return listed({i[0], k[0]}) && eq(as_index(targets({i[0], k[0]})), i[1]);
    });
  }));
  const Tensor terms = compute({x.size(0), x.size(1), x.size(1)}, [&](const Index& i) {
    return select(listed({i[0], i[1]}) && !is_target({i[0], i[2]}),
                  max(1 - right({i[0], i[1]}) + x({i[0], i[2]}), 0), 0) /
           cast(x.dtype(), x.size(1));
  });
  return reduced(b, args,
                 reshape(sum(terms, {1, 2}), given.rank() < 2 ? Shape() : Shape{x.size(0)}),
                 given.dtype());
}

}  // namespace

Converters losses() {
  using X = const Exprs&;
  const std::vector<std::string> pair{"self", "target"};
  return {
      {"mse_loss", pointwise(pair, [](Args&, X x) { return square(x[0] - x[1]); })},
      {"l1_loss", pointwise(pair, [](Args&, X x) { return abs(x[0] - x[1]); })},
      {"smooth_l1_loss", pointwise(pair, smooth_l1)},
      {"huber_loss", pointwise(pair, huber)},
      {"soft_margin_loss", pointwise(pair, [](Args&, X x) { return log1p(exp(-x[0] * x[1])); })},
      {"kl_div", pointwise(pair, kl_divergence)},
      {"hinge_embedding_loss", pointwise(pair, hinge_embedding)},
      {"margin_ranking_loss", margin_ranking},
      {"poisson_nll_loss", poisson},
      {"binary_cross_entropy", binary_cross_entropy},
      {"binary_cross_entropy_with_logits",
       pointwise({"self", "target", "weight", "pos_weight"},
                 [](Args&, X x) {
                   return ((1 - x[1]) * x[0] - log_sigmoid(x[0]) * ((x[3] - 1) * x[1] + 1)) * x[2];
                 })},
      {"nll_loss nll_loss2d nll_loss_nd",
       [](Builder& b, Args& args) {
         return likelihood_loss(b, args, args.tensor("self"), args.tensor("self").dtype());
       }},
      {"cross_entropy_loss", cross_entropy},
      {"torch_nn._linear_cross_entropy_batch_chunked", reduced_linear_cross_entropy},
      {"torch_nn._linear_cross_entropy_batch_chunked_no_reduction",
       [](Builder& b, Args& args) { return linear_cross_entropy(b, args, kNone); }},
      {"cosine_embedding_loss", cosine_embedding},
      {"triplet_margin_loss", triplet_margin},
      {"multi_margin_loss", multi_margin},
      {"multilabel_margin_loss", multilabel_margin},
  };
}

}  // namespace flambeau::aten
