// Common subexpression elimination (CSE) and dead code elimination (DCE).
#include <ranges>

#include "expr/traverse.h"
#include "graph/builder.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

Function eliminate_common_subexpressions(const Function& function) {
  std::unordered_multimap<size_t, Node> seen;
  return rewrite(function, [&](Builder& b, const Node& node) -> std::optional<Values> {
    if (!is_computation(node.op)) return std::nullopt;
    size_t hash = node.is<Map>() ? node.as<Map>()->body->hash : node.op.index();
    for (const Value& input : node.inputs) hash = hash * 31 + input.memory()->hash;
    for (auto [entry, end] = seen.equal_range(hash); entry != end; ++entry) {
      const Node& twin = entry->second;
      const bool in_scope = b.producer(twin.output()) != nullptr;
      if (in_scope && twin.op == node.op && twin.inputs == node.inputs) return twin.outputs;
    }
    seen.emplace(hash, node);
    return std::nullopt;
  });
}

bool has_effect(const Node& node) {
  const auto* call = node.as<Call>();
  return node.is<Assert>() || (call != nullptr && !call->is_pure) ||
         std::ranges::any_of(node.regions, [](const Function& region) {
           return std::ranges::any_of(region.nodes, has_effect);
         });
}

}  // namespace

Function eliminate_dead_code(Function function) {
  std::unordered_set<Expr> live;  // Symbols, and the memory of values.
  const auto keep = [&](const Exprs& names) { live.insert(names.begin(), names.end()); };
  const auto any_live = [&](const Exprs& names) {
    return std::ranges::any_of(names, [&](const Expr& name) { return live.contains(name); });
  };
  const auto memories = [](const Values& values) {
    return mapped(values, [](const Value& value) { return value.memory(); });
  };
  keep(memories(function.results));
  std::vector<Node> kept;
  for (Node& node : std::views::reverse(function.nodes)) {
    if (!has_effect(node) && !any_live(memories(node.outputs)) &&
        !any_live(bound_symbols(node.op))) {
      continue;
    }
    for (Function& region : node.regions) region = eliminate_dead_code(std::move(region));
    keep(memories(used_values(node)));
    keep(mentioned_symbols(node));
    kept.push_back(std::move(node));
  }
  std::ranges::reverse(kept);
  function.nodes = std::move(kept);
  return function;
}

Module cse_and_dce(Module module) {
  module.main = eliminate_dead_code(eliminate_common_subexpressions(module.main));
  ValueSet needed;
  for (const Value& value : free_values(module.main)) needed.insert(value);
  for (const Parameter& parameter : module.parameters) {
    if (parameter.initial) needed.insert(*parameter.initial);
  }
  std::erase_if(module.prepare.results,
                [&](const Value& value) { return !needed.contains(value); });
  module.prepare = eliminate_dead_code(std::move(module.prepare));
  for (const Value& value : free_values(module.prepare)) needed.insert(value);
  std::erase_if(module.constants, [&](const Constant& c) { return !needed.contains(c.value); });
  return module;
}

}  // namespace flambeau
