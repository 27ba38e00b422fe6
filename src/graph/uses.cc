// Which values and symbols the parts of a graph use.
#include "expr/traverse.h"
#include "graph/ir.h"

namespace flambeau {

Values used_values(const Node& node) {
  Values used = node.inputs;
  for (const Function& region : node.regions) used = joined(std::move(used), free_values(region));
  return used;
}

Values free_values(const Function& function) {
  ValueSet known(function.params.begin(), function.params.end());
  Values free;
  const auto use = [&](const Values& values) {
    for (const Value& value : values) {
      if (known.insert(value).second) free.push_back(value);
    }
  };
  for (const Node& node : function.nodes) {
    use(used_values(node));
    known.insert(node.outputs.begin(), node.outputs.end());
  }
  use(function.results);
  return free;
}

Exprs mentioned_symbols(const Node& node) {
  Exprs symbols;
  const auto add = [&](const Exprs& exprs) {
    for (const Expr& e : exprs) {
      for (const Expr& v : nodes_of(e, Kind::Var)) {
        if (!v.is_counter() && !contains(symbols, v)) symbols.push_back(v);
      }
    }
  };
  for_each_field(node.op, Overloaded{
                              [&](std::string_view, const Expr& e) { add({e}); },
                              [&](std::string_view, const Exprs& list) { add(list); },
                              [](std::string_view, const auto&) {},
                          });
  for (const Value& value : joined(node.inputs, node.outputs)) add(value.shape());
  for (const Function& region : node.regions) {
    for (const Node& inner : region.nodes) add(mentioned_symbols(inner));
    for (const Value& result : region.results) add(result.shape());
  }
  return symbols;
}

ValueSet constants_of(const Module& module) {
  ValueSet values(module.prepare.results.begin(), module.prepare.results.end());
  for (const Constant& constant : module.constants) values.insert(constant.value);
  return values;
}

ByValue<int> count_uses(const Function& function) {
  ByValue<int> counts;
  for (const Node& node : function.nodes) {
    for (const Value& value : used_values(node)) ++counts[value];
  }
  for (const Value& value : function.results) ++counts[value];
  return counts;
}

}  // namespace flambeau
