// Fuses each conversion to a narrower type into the kernel that produces its operand. `fuse` does
// that only if nothing else reads the operand. Here the kernel gets several results instead.
#include "expr/traverse.h"
#include "graph/builder.h"
#include "graph/formulas.h"
#include "loops/views.h"
#include "passes/merge_kernels.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// If all that the kernel does is convert each element of one tensor, in memory order: its result,
/// with `x` for that tensor. It may not use a symbol of its own, which might be bound after `x`.
std::optional<Tensor> conversion_of(const Node& kernel, const Value& x) {
  const Function& body = kernel.regions[0];
  const Shape& shape = kernel.output().shape();
  KernelFormulas formulas(body);
  const Expr element = formulas.of(body.results[0]).element();
  const Expr read = flat(formulas.buffers()[0], shape).element(), any = variable("x", x.dtype());
  const Expr rest = substitute(element, {{read, any}});
  if (element_count(shape) != element_count(x.shape()) || nodes_of(rest, Kind::Var) != Exprs{any} ||
      !nodes_of(rest, Kind::Load).empty() || !nodes_of(rest, Kind::Reduce).empty()) {
    return std::nullopt;
  }
  return Tensor(shape, substitute(element, {{read, reshape(x, shape).element()}}));
}

bool ends_in_formula(const Node& kernel) { return has_formula(kernel.regions[0].nodes.back().op); }

bool merge_conversion(Node& producer, const Node& consumer, bool is_last_use) {
  if (!ends_in_formula(producer) || !ends_in_formula(consumer) ||
      size_of(consumer.output().dtype()) >= size_of(consumer.inputs[0].dtype())) {
    return false;
  }
  Function& body = producer.regions[0];
  const std::optional<Tensor> converted = conversion_of(consumer, body.results[0]);
  if (!converted) return false;
  body.nodes.push_back(Builder().finish({*converted}).nodes.at(0));
  body.results.push_back(body.nodes.back().output());
  producer.outputs.push_back(consumer.output());
  if (is_last_use) {  // The wide result need no longer be stored.
    body.results.erase(body.results.begin());
    producer.outputs.erase(producer.outputs.begin());
  }
  return true;
}

}  // namespace

Module fuse_conversions(Module module) {
  // The caller's tensors are written no earlier than before, since a check in between may fail.
  merge_into_producers(module.main, [&](Node& producer, const Node& consumer, bool is_last_use) {
    return !contains(module.main.results, consumer.output()) &&
           merge_conversion(producer, consumer, is_last_use);
  });
  return module;
}

}  // namespace flambeau
