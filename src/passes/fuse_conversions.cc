// Fuses each conversion to a narrower type into the kernel that produces its operand. `fuse` does
// that only if nothing else reads the operand. Here the kernel gets several results instead.
#include "expr/traverse.h"
#include "graph/builder.h"
#include "graph/formulas.h"
#include "loops/views.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// If all that the kernel does is narrow each element of one tensor, in memory order: its result,
/// with `x` for that tensor.
std::optional<Tensor> conversion_of(const Node& kernel, const Value& x) {
  const Function& body = kernel.regions[0];
  const Shape& shape = kernel.output().shape();
  KernelFormulas formulas(body);
  const Expr element = formulas.of(body.results[0]).element();
  const Expr read = flat(formulas.buffers()[0], shape).element();
  const Expr rest = substitute(element, {{read, variable("x", x.dtype())}});
  const auto is_needed = [&](const Expr& i) { return i.is_counter() && depends_on(rest, i); };
  if (element_count(shape) != element_count(x.shape()) || rest == element ||
      !nodes_of(rest, Kind::Load).empty() || std::ranges::any_of(coordinates(shape), is_needed)) {
    return std::nullopt;
  }
  return Tensor(shape, substitute(element, {{read, reshape(x, shape).element()}}));
}

bool is_plain_kernel(const Node& node) {
  return node.is<Fused>() && has_formula(node.regions[0].nodes.back().op);
}

bool may_narrow(const Node& node) {
  return is_plain_kernel(node) && node.inputs.size() == 1 &&
         size_of(node.output().dtype()) < size_of(node.inputs[0].dtype());
}

void fuse_conversions_in(Function& function) {
  struct Producer {
    Node* kernel;
    Value inside;
  };
  ByValue<int> uses = count_uses(function);
  ByValue<Producer> producers;
  std::vector<Node> nodes;
  nodes.reserve(function.nodes.size());
  for (Node& node : function.nodes) {
    const auto found = may_narrow(node) && !contains(function.results, node.output())
                           ? producers.find(node.inputs[0])
                           : producers.end();
    if (const std::optional<Tensor> converted =
            found == producers.end() ? std::nullopt : conversion_of(node, found->second.inside)) {
      Node& kernel = *found->second.kernel;
      Function& body = kernel.regions[0];
      body.nodes.push_back(Builder().finish({*converted}).nodes.at(0));
      body.results.push_back(body.nodes.back().output());
      kernel.outputs.push_back(node.output());
      if (--uses[node.inputs[0]] == 0) {
        body.results.erase(body.results.begin());
        kernel.outputs.erase(kernel.outputs.begin());
      }
      continue;
    }
    Node& added = nodes.emplace_back(std::move(node));
    if (is_plain_kernel(added)) {
      producers.emplace(added.output(), Producer{&added, added.regions[0].results[0]});
    } else if (!added.is<Fused>()) {
      std::ranges::for_each(added.regions, fuse_conversions_in);
    }
  }
  function.nodes = std::move(nodes);
}

}  // namespace

Module fuse_conversions(Module module) {
  fuse_conversions_in(module.main);
  return module;
}

}  // namespace flambeau
