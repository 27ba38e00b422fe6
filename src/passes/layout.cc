// Layout selection. All memory is row-major, so a layout is a permutation at the end of the kernel
// that stores a value, and the inverse view at the start of each kernel that reads it.
#include "expr/traverse.h"
#include "graph/builder.h"
#include "graph/formulas.h"
#include "loops/views.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// An estimate of the stride of each axis.
std::vector<double> likely_strides(const Tensor& offsets) {
  const Index origin(offsets.rank());
  return mapped(sequence(0, offsets.rank()), [&](int64_t axis) {
    const Expr last = offsets.size(axis) - 1;
    const auto span =
        static_cast<double>(guess(offsets(with(origin, axis, last)) - offsets(origin)));
    return std::abs(span) / static_cast<double>(std::max<int64_t>(guess(last), 1));
  });
}

/// The values whose layout must not change.
ValueSet fixed_values(const Function& function) {
  ValueSet fixed(function.results.begin(), function.results.end());
  for (const Node& node : function.nodes) {
    if (!node.is<Fused>()) {
      for (const Value& value : used_values(node)) fixed.insert(value);
      continue;
    }
    const Node& last = node.regions[0].nodes.back();
    if (updates_base(last.op)) fixed.insert(node.inputs[0]);
    if (keeps_layout(last.op)) fixed.insert(node.outputs.begin(), node.outputs.end());
  }
  return fixed;
}

struct Permuted {
  Value stored;
  Ints order;
};

/// Makes the kernel take the permuted forms of its operands.
void read_permuted(Node& kernel, const ByValue<Permuted>& permuted) {
  Function& body = kernel.regions[0];
  for (size_t i = 0; i < kernel.inputs.size(); ++i) {
    const auto found = permuted.find(kernel.inputs[i]);
    if (found == permuted.end()) continue;
    Builder b;
    const Value param = b.parameter(found->second.stored.type());
    Node view = b.finish({permute(param, inverse_permutation(found->second.order))}).nodes.at(0);
    view.outputs = {body.params[i]};
    body.nodes.insert(body.nodes.begin(), std::move(view));
    body.params[i] = param;
    kernel.inputs[i] = found->second.stored;
  }
}

Function choose_in(Function function) {
  const ValueSet fixed = fixed_values(function);
  ByValue<Permuted> permuted;
  for (Node& node : function.nodes) {
    if (!node.is<Fused>()) {
      for (Function& region : node.regions) region = choose_in(std::move(region));
      continue;
    }
    read_permuted(node, permuted);
    if (fixed.contains(node.output())) continue;
    Function& body = node.regions[0];
    const std::optional<Tensor> offsets = main_offsets(body);
    const Ints order = offsets ? order_by_stride(likely_strides(*offsets)) : Ints();
    if (std::ranges::is_sorted(order)) continue;
    const Function last = Builder().finish({permute(body.results[0], order)});
    body.nodes.push_back(last.nodes.at(0));
    body.results = last.results;
    const Value stored(last.results[0].type());
    permuted.emplace(node.output(), Permuted{stored, order});
    node.outputs = {stored};
  }
  return function;
}

}  // namespace

Module choose_layouts(Module module) {
  module.main = choose_in(std::move(module.main));
  return module;
}

}  // namespace flambeau
