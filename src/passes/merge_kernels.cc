#include "passes/merge_kernels.h"

namespace flambeau {

void merge_into_producers(Function& function, const MergeRule& rule) {
  ByValue<int> uses = count_uses(function);
  ByValue<size_t> producers;
  std::vector<Node> nodes;
  for (Node& node : function.nodes) {
    if (!node.is<Fused>()) {
      for (Function& region : node.regions) merge_into_producers(region, rule);
    } else {
      const auto found = node.inputs.size() == 1 ? producers.find(node.inputs[0]) : producers.end();
      if (found != producers.end() && rule(nodes[found->second], node, uses[node.inputs[0]] == 1)) {
        --uses[node.inputs[0]];
        continue;
      }
      producers.emplace(node.output(), nodes.size());
    }
    nodes.push_back(std::move(node));
  }
  function.nodes = std::move(nodes);
}

}  // namespace flambeau
