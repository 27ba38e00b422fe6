#include "passes/convolutions.h"
#include "passes/passes.h"

namespace flambeau {

Module pack_contractions(Module module) {
  const Values constants = constants_of(module);
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    const auto is_empty = [](const Value& value) { return element_count(value.shape()).is(0); };
    if (std::ranges::any_of(node.inputs, is_empty)) return std::nullopt;
    if (const auto* conv = node.as<Conv>()) {
      return Values{lower_convolution(b, *conv, node.inputs, contains(constants, node.inputs[1]))};
    }
    const auto* matmul = node.as<Matmul>();
    if (matmul == nullptr || proved(node.output().size(-1) < kFewestColumns)) return std::nullopt;
    return Values{packed_matmul(b, node.inputs[0], node.inputs[1], matmul->transposed)};
  });
  return clean(std::move(module));
}

}  // namespace flambeau
