#include "graph/kernel_cost.h"

#include "graph/builder.h"

namespace flambeau {

KernelCost cost_of(const Function& body) {
  KernelCost total{0, 0};
  ByValue<Expr> elements_read;
  for (const Node& node : body.nodes) {
    const Cost cost = cost_of(node.op, tensors_of(node.inputs));
    total.operations = total.operations + cost.operations;
    if (is_tiled(node.op)) total.multiplies = cost.multiplies;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      Expr& most = elements_read[node.inputs[i]];
      most = max(most, cost.reads[i]);
    }
    for (const Value& result : node.outputs) {
      if (!contains(body.results, result)) continue;
      const Expr written = cost.writes.value_or(element_count(result.shape()));
      total.bytes = total.bytes + written * size_of(result.dtype());
    }
  }
  for (const Value& param : body.params) {
    total.bytes = total.bytes + elements_read[param] * size_of(param.dtype());
  }
  return total;
}

}  // namespace flambeau
