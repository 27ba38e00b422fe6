// Nodes that are the same for every example run once. If all the other nodes can take a leading
// batch axis, they are given one. Otherwise they become the body of a loop over the examples.
#include "frontend/aten/support/batching.h"

#include "expr/traverse.h"
#include "frontend/aten/products.h"
#include "frontend/aten/support/iteration.h"
#include "graph/calls.h"

namespace flambeau::aten {
namespace {

/// Whether the node can take a batch axis. Convolution and attention are excluded, since their
/// batched formulas would be slower than a loop over their kernels.
bool can_lift(const Node& node) {
  return (has_formula(node.op) && !node.is<Conv>() && !node.is<Attention>()) || node.is<Item>() ||
         node.is<Assert>() || node.is<Scan>() || node.is<Argsort>() || node.is<Scatter>();
}

/// Draws one random key for the batch, and returns a node that derives each example's key from it.
Node draw_for_example(Builder& b, Node draw, const Expr& example) {
  constexpr int64_t kOddMultiplier = 0x5851F42D4C957F2D;
  const Value own = draw.output(), shared(own.type());
  draw.outputs = {shared};
  b.append(std::move(draw));
  const Tensor words = compute(own.shape(), [&](const Index& i) {
    return select(eq(i[0], 0), (shared(i) ^ cast(DType::I64, example)) * kOddMultiplier, shared(i));
  });
  Node node = Builder(&b).finish({words}).nodes.at(0);
  node.outputs = {own};
  return node;
}

class Lifter {
 public:
  Lifter(Builder& b, Expr count, Expr example)
      : b_(b), count_(std::move(count)), example_(std::move(example)) {}

  void lift(const Node& node) {
    b_.set_origin(node.origin);
    if (const auto* item = node.as<Item>()) {
      numbers_.emplace(item->symbol, cast(item->symbol.type(), one(node.inputs[0]).element()));
    } else if (const auto* assertion = node.as<Assert>()) {
      check(*assertion);
    } else {
      lifted_.emplace(node.output(), b_.emit(compute_all(node)));
    }
  }

  /// The value for all the examples, along a new first axis.
  Tensor all(const Value& value) const { return stacked_over(one(value)); }

 private:
  Tensor one(const Value& value) const {
    return lifted_.contains(value) ? pick(lifted_.at(value), 0, example_) : Tensor(value);
  }

  Tensor stacked_over(const Tensor& x) const {
    return compute(joined({count_}, x.shape()), [&](const Index& i) {
      return substitute(substitute(x(part(i, 1)), numbers_), {{example_, i[0]}});
    });
  }

  Tensor compute_all(const Node& node) {
    const Tensors in = mapped(node.inputs, [&](const Value& x) { return all(x); });
    if (const auto* product = node.as<Matmul>()) {
      const Value& right = node.inputs[Matmul::kRight];
      if (lifted_.contains(right) || right.rank() > 2) return b_.emit(*product, in);
      return product->transposed ? linear(b_, in[0], right) : matmul(b_, in[0], right);
    }
    if (const auto* scan = node.as<Scan>()) {
      return b_.emit(Scan{scan->combiner, scan->axis + 1}, in);
    }
    if (const auto* sort = node.as<Argsort>()) {
      return b_.emit(Argsort{sort->axis + 1, sort->descending, sort->count, sort->is_top_k}, in);
    }
    if (const auto* scatter = node.as<Scatter>()) return scatter_all(*scatter, in);
    return stacked_over(
        define(node.op, mapped(node.inputs, [&](const Value& x) { return one(x); })));
  }

  Tensor scatter_all(const Scatter& op, const Tensors& in) {
    const Expr size = cast(DType::I64, element_count(part(in[Scatter::kBase].shape(), 1)));
    const Tensor& given = in[Scatter::kOffsets];
    const Tensor offsets = compute(given.shape(), [&](const Index& i) {
      return select(in_range(given(i), size), cast(DType::I64, i[0]) * size + given(i), -1);
    });
    const Ints axes = mapped(op.parallel_axes, [](int64_t axis) { return axis + 1; });
    return b_.emit(Scatter{op.combiner, joined({0}, axes)}, with(in, Scatter::kOffsets, offsets));
  }

  /// The message is that of the first example that fails.
  void check(const Assert& assertion) {
    const auto for_all = [&](const Expr& index) {
      return stacked_over({{}, cast(DType::I64, index)});
    };
    const Tensor failures = for_all(select(assertion.condition, count_, example_));
    const Expr first = b_.item(reduce(Combiner::Min, failures, {0}));
    const Exprs shown = mapped(assertion.shown, [&](const Expr& e) {
      return b_.item(Tensor({}, read_clamped(for_all(e), {first})));
    });
    b_.assume(first >= count_, assertion.message, shown, assertion.got);
  }

  Builder& b_;
  Expr count_, example_;
  ByValue<Value> lifted_;
  ExprMap numbers_;  ///< Each Item's symbol, as a formula for one example.
};

}  // namespace

BatchedRegion::BatchedRegion(Builder& b, const Expr& count, bool draws_differ)
    : b_(b),
      start_(b.node_count()),
      count_(count),
      example_(symbol("example", {0, std::max<int64_t>(count->range.hi - 1, 0)})),
      draws_differ_(draws_differ) {}

Tensor BatchedRegion::one_of(const Tensor& x, int64_t axis) const {
  return count_.is(0) ? full(without(x.shape(), axis), cast(x.dtype(), 0))
                      : pick(x, axis, example_);
}

Tensors BatchedRegion::finish(const Tensors& results) const {
  const Values values = mapped(results, [&](const Tensor& x) { return b_.emit(x); });
  std::unordered_set<Expr> varying{example_};  // Symbols, and the memory of values.
  const auto any_varies = [&](const Exprs& names) {
    return std::ranges::any_of(names, [&](const Expr& name) { return varying.contains(name); });
  };
  std::vector<Node> nodes;
  bool lifts = true;
  for (Node& node : b_.take_nodes(start_)) {
    const auto memory = [](const Value& x) { return x.memory(); };
    if (draws_differ_ && is_call_of<builtin::Draw>(node)) {
      node = draw_for_example(b_, node, example_);
    }
    if (!any_varies(mapped(used_values(node), memory)) && !any_varies(mentioned_symbols(node)) &&
        !(draws_differ_ && draws_numbers(node))) {
      b_.append(std::move(node));
      continue;
    }
    if (!draws_differ_ && draws_numbers(node)) {
      refuse({"random numbers that a vmap with randomness=\"same\" can draw once",
              "some that are drawn inside a branch or a loop", "draw them before it"});
    }
    for (const Expr& name : joined(mapped(node.outputs, memory), bound_symbols(node.op))) {
      varying.insert(name);
    }
    lifts = lifts && can_lift(node) && !any_varies(mentioned_symbols({Fused(), node.outputs}));
    nodes.push_back(std::move(node));
  }
  if (lifts) {
    Lifter lifter(b_, count_, example_);
    for (const Node& node : nodes) lifter.lift(node);
    return mapped(values, [&](const Value& x) { return lifter.all(x); });
  }
  return scan_loop(b_, count_, {}, [&](Builder& body, const Expr& step, const Tensors&) {
    body.emit_all(Item{example_}, {Tensor({}, cast(DType::I64, step))});
    for (const Node& node : nodes) body.append(node);
    return tensors_of(values);
  });
}

}  // namespace flambeau::aten
