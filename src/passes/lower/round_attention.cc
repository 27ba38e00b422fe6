#include "graph/builder.h"
#include "passes/passes.h"

namespace flambeau {

Module round_attention(Module module, const ContractionPlan& plan) {
  if (!plan.has_amx) return module;
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    const auto* op = node.as<Attention>();
    if (op == nullptr) return std::nullopt;
    const Value& query = node.inputs[Attention::kQuery];
    const NumberFormat& format = plan.format_for(query.dtype(), plan.matmuls);
    // With one vector of queries, rounding the keys and values would cost more than it saves.
    if (!format.element || proved(query.size(1) <= kPanelWidth) || !query.size(3).as_int() ||
        !node.output().size(3).as_int()) {
      return std::nullopt;
    }
    return Values{b.emit(RoundedAttention{*op, &format}, tensors_of(node.inputs))};
  });
  return module;
}

}  // namespace flambeau
