// The host must wait for the GPU to learn whether a check on data has passed. Kernels cannot fail,
// so they may run before the check. This pass delays checks until the host must know the outcome:
// the end of the function, or a node whose side effect would outlast a failure. One wait then
// serves all the delayed checks.
#include "expr/traverse.h"
#include "passes/bufferize.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// The symbols that anything but a check depends on.
std::unordered_set<Expr> needed_symbols(const Function& function) {
  std::unordered_set<Expr> needed;
  for (const Node& node : function.nodes) {
    if (node.is<Item>() || node.is<Assert>()) continue;
    for (const Expr& symbol : mentioned_symbols(node)) needed.insert(symbol);
  }
  return needed;
}

}  // namespace

Module defer_checks(Module module) {
  const std::unordered_set<Expr> needed = needed_symbols(module.main);
  const ValueSet inputs(module.main.params.begin(), module.main.params.end());
  ValueSet written;
  for (size_t i = 0; i < module.parameters.size(); ++i) {
    if (module.parameters[i].written) written.insert(module.main.params[i]);
  }
  std::vector<Node> nodes, items, checks;
  const auto settle = [&] {
    for (std::vector<Node>* held : {&items, &checks}) {
      std::ranges::move(std::exchange(*held, {}), std::back_inserter(nodes));
    }
  };
  const auto is_unread = [&](const Expr& symbol) {
    return std::ranges::any_of(items,
                               [&](const Node& n) { return n.as<Item>()->symbol == symbol; });
  };
  for (Node& node : module.main.nodes) {
    if (const auto* item = node.as<Item>()) {
      const bool is_needed = needed.contains(item->symbol);
      const bool is_given = inputs.contains(node.inputs[0]);
      (is_given && is_needed ? nodes : items).push_back(std::move(node));
      if (is_needed && !is_given) settle();
    } else if (node.is<Assert>()) {
      const bool waits = std::ranges::any_of(mentioned_symbols(node), is_unread);
      (waits ? checks : nodes).push_back(std::move(node));
    } else {
      const Values bases = overwritten_inputs(node);
      const bool updates = !bases.empty() && written.contains(bases[0]);
      if (updates) written.insert(node.outputs[0]);
      const auto* call = node.as<Call>();
      const bool has_side_effect =
          call != nullptr ? !call->is_pure && !call->is_provisional : updates || !node.is<Fused>();
      if (has_side_effect) settle();
      nodes.push_back(std::move(node));
    }
  }
  settle();
  module.main.nodes = std::move(nodes);
  return module;
}

}  // namespace flambeau
