// Tied weights: an embedding that is also a matmul's operand is stored once, packed.
#include "graph/builder.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// Packs the embedding tables that only another method uses in a matmul. Both methods' packed
/// copies are then equal, and the artifact stores one.
void pack_as_other_methods_do(Module& module) {
  Builder prepare;
  Tensors results = tensors_of(module.prepare.results);
  for (const Node& node : module.prepare.nodes) prepare.append(node);
  for (const Constant& constant : module.constants) {
    if (constant.is_multiplied) results.push_back(prepare.emit(Pack{true}, {constant.value}));
  }
  module.prepare = prepare.finish(results);
}

}  // namespace

Module share_packed_weights(Module module) {
  pack_as_other_methods_do(module);
  ByValue<Tensor> unpacked;
  for (const Node& node : module.prepare.nodes) {
    const auto* pack = node.as<Pack>();
    if (pack == nullptr || !contains(module.prepare.results, node.output())) continue;
    const Value& weight = node.inputs[0];
    unpacked.emplace(weight, pack->unpack(node.output(), weight.size(pack->transposed ? -2 : -1)));
  }
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    const auto is_packed = [&](const Value& value) { return unpacked.contains(value); };
    if (!node.is<Map>() || std::ranges::none_of(node.inputs, is_packed)) return std::nullopt;
    return Values{b.emit(node.op, mapped(node.inputs, [&](const Value& value) -> Tensor {
                           return is_packed(value) ? unpacked.at(value) : Tensor(value);
                         }))};
  });
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
