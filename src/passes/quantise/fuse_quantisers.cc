// Fuses the quantisation of activations into the kernel that produces them, so that the float
// values are stored only if something else reads them.
#include <utility>

#include "expr/traverse.h"
#include "graph/formulas.h"
#include "loops/reduction.h"
#include "loops/views.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// The kernel's Quantise, if all that the kernel does is quantise one tensor in memory order.
const Quantise* lone_quantiser(const Node& kernel) {
  if (!kernel.is<Fused>() || kernel.inputs.size() != 1) return nullptr;
  const Node& last = kernel.regions[0].nodes.back();
  if (!last.is<Quantise>() || last.as<Quantise>()->keeps_operand) return nullptr;
  KernelFormulas formulas(kernel.regions[0]);
  const Tensor x = formulas.of(last.inputs[0]);
  const bool is_whole = element_count(x.shape()) == element_count(kernel.inputs[0].shape()) &&
                        x.element() == flat(formulas.buffers()[0], x.shape()).element();
  return is_whole ? last.as<Quantise>() : nullptr;
}

/// Whether a kernel can produce its result one quantisation block at a time.
bool can_quantise(const Function& body, const Quantise& quantiser) {
  if (!has_formula(body.nodes.back().op)) return false;
  const Value& result = body.results[0];
  const auto tiled = std::ranges::find_if(body.nodes, is_tiled, &Node::op);
  if (tiled != body.nodes.end()) {
    const std::optional<Tensor> offsets = main_offsets(body);
    return writes_blocks(tiled->op, tiled->output().shape(), quantiser) && offsets &&
           offsets->element() == flatten(coordinates(result.shape()), result.shape());
  }
  const Expr rows = element_count(result.shape()) / quantiser.depth;
  const Expr k = counter("k", quantiser.depth);
  const Expr element =
      reshape(KernelFormulas(body).of(result), {rows, quantiser.depth})({counter("row", rows), k});
  return can_vectorise(element, k) && scattered_loads(element, k) == 0;
}

void fuse_quantisers_in(Function& function) {
  ByValue<int> uses = count_uses(function);
  ByValue<Node*> producers;
  std::vector<Node> nodes;
  nodes.reserve(function.nodes.size());
  for (Node& node : function.nodes) {
    const Quantise* quantiser = lone_quantiser(node);
    const auto producer = quantiser == nullptr ? producers.end() : producers.find(node.inputs[0]);
    if (producer != producers.end() && can_quantise(producer->second->regions[0], *quantiser)) {
      Node& kernel = *producer->second;
      Function& body = kernel.regions[0];
      Quantise op = *quantiser;
      op.keeps_operand = uses[kernel.output()] > 1;
      kernel.outputs = joined(node.outputs, op.keeps_operand ? kernel.outputs : Values());
      const Values results = mapped(kernel.outputs, [](const Value& y) { return Value(y.type()); });
      body.nodes.push_back({op, std::exchange(body.results, results), results, {}, node.origin});
      continue;
    }
    Node& added = nodes.emplace_back(std::move(node));
    if (added.is<Fused>()) {
      producers.emplace(added.output(), &added);
    } else {
      std::ranges::for_each(added.regions, fuse_quantisers_in);
    }
  }
  function.nodes = std::move(nodes);
}

}  // namespace

Module fuse_quantisers(Module module) {
  fuse_quantisers_in(module.main);
  return module;
}

}  // namespace flambeau
