// A function's results are handed over with their memory, so none may be an input, a constant,
// borrowed memory or another result.
#include <ranges>

#include "passes/bufferize.h"
#include "passes/passes.h"

namespace flambeau {

namespace {

Function with_own_results(Function function) {
  ValueSet unclaimed, lent;
  for (Node& node : function.nodes) {
    const bool updates_lent = updates_base(node.op) && lent.contains(node.inputs[0]);
    (returns_borrowed(node) || updates_lent ? lent : unclaimed)
        .insert(node.outputs.begin(), node.outputs.end());
    for (Function& region : node.regions) {
      if (!node.is<Fused>()) region = with_own_results(std::move(region));
    }
  }
  // In reverse order, so that updated state keeps the memory that it was updated in, and an equal
  // output gets the copy.
  for (Value& result : std::views::reverse(function.results)) {
    if (unclaimed.erase(result) != 0) continue;
    const Value copy(result.type());
    function.nodes.push_back({Copy(), {result}, {copy}});
    result = copy;
  }
  return function;
}

}  // namespace

Module own_results(Module module) {
  module.main = with_own_results(std::move(module.main));
  return module;
}

}  // namespace flambeau
