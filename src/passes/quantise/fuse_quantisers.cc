// Fuses the quantisation of activations into the kernel that produces them, so that the float
// values are stored only if something else reads them.
#include <utility>

#include "expr/traverse.h"
#include "graph/formulas.h"
#include "loops/reduction.h"
#include "loops/views.h"
#include "passes/merge_kernels.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// The kernel's Quantise, if all that the kernel does is quantise one tensor in memory order.
const Quantise* lone_quantiser(const Node& kernel) {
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

bool merge_quantiser(Node& producer, const Node& consumer, bool is_last_use) {
  const Quantise* quantiser = lone_quantiser(consumer);
  Function& body = producer.regions[0];
  if (quantiser == nullptr || !can_quantise(body, *quantiser)) return false;
  Quantise op = *quantiser;
  op.keeps_operand = !is_last_use;
  producer.outputs = joined(consumer.outputs, op.keeps_operand ? producer.outputs : Values());
  const Values results = mapped(producer.outputs, [](const Value& y) { return Value(y.type()); });
  body.nodes.push_back({op, std::exchange(body.results, results), results, {}, consumer.origin});
  return true;
}

}  // namespace

Module fuse_quantisers(Module module) {
  merge_into_producers(module.main, merge_quantiser);
  return module;
}

}  // namespace flambeau
