#include "graph/cost.h"

#include "expr/traverse.h"
#include "graph/builder.h"
#include "graph/formulas.h"

namespace flambeau {
namespace {

/// How many values `e` takes: one for each value of the counters that it depends on.
Expr evaluations(const Expr& e) {
  Expr count = 1;
  for (const Expr& k : free_variables(e)) {
    if (!k.is_counter()) continue;
    const bool varies = std::ranges::any_of(nodes_of(k.extent()), [](const Expr& part) {
      return part.is_counter() || part.kind() == Kind::Load;
    });
    count = count * (varies ? std::max<int64_t>(estimate(k.extent(), 1), 1) : k.extent());
  }
  return count;
}

Expr operations_in(const Tensor& formula) {
  Expr total = 0;
  for (const Expr& e : nodes_of(formula.element())) {
    if (!is_float(e.type()) || e.args().empty() ||
        contains(std::array{Kind::Load, Kind::Buffer, Kind::Cast, Kind::Guard}, e.kind())) {
      continue;
    }
    total = total +
            evaluations(e.kind() == Kind::Reduce ? e.arg(0) : e) * (e.kind() == Kind::Dot   ? 3
                                                                    : e.kind() == Kind::Fma ? 2
                                                                                            : 1);
  }
  return total;
}

/// A gather or a slice reads only a part of its operand.
Expr elements_read(const Node& node, const Value& operand) {
  const Expr all = element_count(operand.shape());
  if (node.is<PagedAttention>() && operand == node.inputs[1]) return 0;
  if (node.is<WinogradProduct>() && operand == node.inputs[3]) return 0;  // It is seldom needed.
  if (!node.is<Map>()) return all;
  Expr total = 0;
  for (const Expr& read : reads_of(formula_of(node), operand)) total = total + evaluations(read);
  return min(total, all);
}

}  // namespace

Cost cost_of(const Function& body) {
  const Node& last = body.nodes.back();
  Cost cost{0, last.is<Scatter>() ? last.inputs[2].type().bytes() : last.output().type().bytes()};
  for (const Node& node : body.nodes) {
    // Winograd's definition repeats each product for every pixel that it goes into.
    const auto* winograd = node.as<WinogradProduct>();
    if (node.is<PagedAttention>()) continue;  // Its work depends on the cache's contents.
    const Op op = winograd != nullptr ? PackedMatmul{winograd->shape[3]} : node.op;
    if (has_formula(op)) {
      cost.operations = cost.operations + operations_in(define(op, tensors_of(node.inputs)));
    }
  }
  for (const Value& param : part(body.params, last.is<Scatter>() ? 1 : 0)) {
    Expr most = 0;
    for (const Node& node : body.nodes) {
      if (contains(node.inputs, param)) most = max(most, elements_read(node, param));
    }
    cost.bytes = cost.bytes + most * size_of(param.dtype());
  }
  return cost;
}

}  // namespace flambeau
