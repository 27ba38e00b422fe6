#include "graph/builder.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// The values that come from a product of activations that `quantize` has rounded to bytes, with no
/// other product in between. So a layer that `keep` names also keeps the attention after it exact.
ValueSet rounded_to_bytes(const Function& function) {
  ValueSet values;
  const auto is_rounded = [&](const Value& x) { return values.contains(x); };
  for (const Node& node : function.nodes) {
    const auto* product = node.as<Contraction>();
    if (product != nullptr ? product->left.block != 0 && product->left.format->bits() == 8
                           : std::ranges::any_of(node.inputs, is_rounded)) {
      values.insert(node.outputs.begin(), node.outputs.end());
    }
  }
  return values;
}

}  // namespace

Module round_attention(Module module, const ContractionPlan& plan) {
  if (!plan.has_amx) return module;
  const ValueSet coarse = rounded_to_bytes(module.main);
  const auto format_of = [&](const Values& in) -> const NumberFormat* {
    const DType dtype = in[Attention::kQuery].dtype();
    if (dtype != DType::F32 && dtype != DType::BF16) return &number_format("full");
    // These operands already have the error of bytes, so rounding them to bfloat16 adds little.
    const auto is_coarse = [&](const Value& x) { return coarse.contains(x); };
    if (std::ranges::all_of(part(in, 0, Attention::kMask), is_coarse)) {
      return &number_format("bf16x2");
    }
    // The softmax's weights are float32 even in a bfloat16 model.
    const bool splits_weights = dtype == DType::BF16 && !plan.matmuls->element;
    return splits_weights ? &number_format("bf16x2_split") : plan.matmuls;
  };
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    const auto* op = node.as<Attention>();
    if (op == nullptr) return std::nullopt;
    const Value& query = node.inputs[Attention::kQuery];
    const NumberFormat* format = format_of(node.inputs);
    // With one vector of queries, rounding the keys and values would cost more than it saves.
    if (!format->element || proved(query.size(1) <= kPanelWidth) || !query.size(3).as_int() ||
        !node.output().size(3).as_int()) {
      return std::nullopt;
    }
    return Values{b.emit(RoundedAttention{*op, format}, tensors_of(node.inputs))};
  });
  return module;
}

}  // namespace flambeau
