#include "passes/convolutions.h"
#include "passes/passes.h"

namespace flambeau {

Module pack_contractions(Module module, Pairing pairing) {
  const Values constants = constants_of(module);
  const ValueSet is_constant(constants.begin(), constants.end());
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    const auto is_empty = [](const Value& value) { return element_count(value.shape()).is(0); };
    if (std::ranges::any_of(node.inputs, is_empty)) return std::nullopt;
    const bool can_pair = !node.inputs.empty() &&
                          contains(std::array{DType::F32, DType::BF16}, node.inputs[0].dtype());
    if (const auto* conv = node.as<Conv>()) {
      return Values{lower_convolution(
          b, *conv, node.inputs,
          {is_constant.contains(node.inputs[1]), can_pair && pairing.convolutions})};
    }
    const auto* matmul = node.as<Matmul>();
    if (matmul == nullptr || proved(node.output().size(-1) < kFewestColumns)) return std::nullopt;
    const Value &left = node.inputs[0], &right = node.inputs[1];
    if (!can_pair || !pairing.matmuls)
      return Values{packed_matmul(b, left, right, matmul->transposed)};
    const int64_t last = left.rank() - 1;
    return Values{packed_matmul(b, in_pairs(left, last),
                                in_pairs(right, matmul->transposed ? last : last - 1),
                                matmul->transposed, true)};
  });
  return clean(std::move(module));
}

}  // namespace flambeau
