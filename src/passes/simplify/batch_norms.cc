// Batch norm folding: conv(x, w) * scale + shift = conv(x, w * scale) + shift.
#include "graph/builder.h"
#include "passes/passes.h"
#include "passes/quantise/weights.h"

namespace flambeau {

Module fold_batch_norms(Module module) {
  const ValueSet is_constant = constants_of(module);
  ByValue<int> uses = count_uses(module.main);
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    if (!node.is<ChannelAffine>() || uses[node.inputs[Norm::kData]] != 1) return std::nullopt;
    const Node* conv = b.producer(node.inputs[Norm::kData]);
    if (conv == nullptr || !conv->is<Conv>() || is_half(conv->inputs[Conv::kWeight].dtype())) {
      return std::nullopt;
    }
    // A quantised weight keeps its integers, and the norm is folded into its scales.
    const Node* quantised = dequantise_behind(b, conv->inputs[Conv::kWeight]);
    const Value& weight =
        quantised != nullptr ? quantised->inputs[Dequantise::kScales] : conv->inputs[Conv::kWeight];
    for (const Value& value :
         joined(part(conv->inputs, Conv::kBias), part(node.inputs, Norm::kScale))) {
      if (!is_constant.contains(value)) return std::nullopt;
    }
    if (quantised == nullptr && !is_constant.contains(weight)) return std::nullopt;
    const Value &scale = node.inputs[Norm::kScale], &shift = node.inputs[Norm::kShift];
    Tensor scaled =
        compute(weight.shape(), [&](const Index& i) { return weight(i) * scale({i[0]}); });
    const Tensor bias = compute(shift.shape(), [&](const Index& i) {
      return conv->inputs.size() > Conv::kBias ? conv->inputs[Conv::kBias](i) * scale(i) + shift(i)
                                               : shift(i);
    });
    b.set_origin(conv->origin);
    if (quantised != nullptr) {
      scaled =
          b.emit(quantised->op, with(tensors_of(quantised->inputs), Dequantise::kScales, scaled));
    }
    return Values{b.emit(conv->op, {conv->inputs[Conv::kData], scaled, bias})};
  });
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
