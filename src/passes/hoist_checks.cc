// A call that fails must leave the caller's tensors as they were, so an input is updated in place
// only after the last check. This moves checks, and their operands, ahead of the first update.
#include "passes/passes.h"

namespace flambeau {

Module hoist_checks(Module module) {
  ValueSet written, late, needed;
  for (size_t i = 0; i < module.parameters.size(); ++i) {
    if (module.parameters[i].written && !module.parameters[i].initial) {
      written.insert(module.main.params[i]);
    }
  }
  std::vector<Node>& nodes = module.main.nodes;
  const auto updates = [&](const Node& node) {
    return updates_base(node.op) && written.contains(node.inputs[0]);
  };
  const auto is_check = [](const Node& node) { return node.is<Item>() || node.is<Assert>(); };
  // The search stops at a check that depends on an update, or at a node that may have side effects.
  const auto first = std::ranges::find_if(nodes, updates);
  auto end = first;
  for (; end != nodes.end(); ++end) {
    const bool is_late = updates(*end) || std::ranges::any_of(end->inputs, [&](const Value& x) {
                           return late.contains(x);
                         });
    if (!is_computation(end->op) && (is_late || !is_check(*end))) break;
    if (is_late) late.insert(end->outputs.begin(), end->outputs.end());
  }
  std::vector<Node> early, rest;
  for (auto next = end; next != first;) {
    Node& node = *--next;
    const bool goes = is_check(node) || std::ranges::any_of(node.outputs, [&](const Value& y) {
                        return needed.contains(y);
                      });
    if (goes) needed.insert(node.inputs.begin(), node.inputs.end());
    (goes ? early : rest).push_back(std::move(node));
  }
  std::move(rest.rbegin(), rest.rend(), std::move(early.rbegin(), early.rend(), first));
  return module;
}

}  // namespace flambeau
