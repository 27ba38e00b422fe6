#include "passes/lower/convolutions.h"
#include "passes/lower/winograd.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// Only float32 is ever rounded. A CPU multiplies the program's own bfloat16 in pairs too.
Compute compute_for(DType dtype, Compute allowed) {
  return dtype == DType::F32 || (dtype == DType::BF16 && allowed == Compute::Bf16) ? allowed
                                                                                   : Compute::Full;
}

}  // namespace

Module lower_contractions(Module module, const ContractionPlan& plan) {
  const Values constants = constants_of(module);
  const ValueSet is_constant(constants.begin(), constants.end());
  const ValueSet discretised = discretised_values(module.main);
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    const auto is_empty = [](const Value& value) { return element_count(value.shape()).is(0); };
    if (std::ranges::any_of(node.inputs, is_empty)) return std::nullopt;
    if (const auto* conv = node.as<Conv>()) {
      const Multiplier multiplier{plan.for_gpu,
                                  compute_for(node.inputs[0].dtype(), plan.convolutions)};
      // Winograd's filters would cost too much to make on each call.
      const bool allows_winograd = !plan.for_gpu && is_constant.contains(node.inputs[1]) &&
                                   !discretised.contains(node.output());
      return Values{lower_convolution(b, *conv, node.inputs, multiplier, allows_winograd)};
    }
    const auto* matmul = node.as<Matmul>();
    if (matmul == nullptr || proved(node.output().size(-1) < kFewestColumns)) return std::nullopt;
    const Value &left = node.inputs[0], &right = node.inputs[1];
    const Multiplier multiplier{plan.for_gpu, compute_for(left.dtype(), plan.matmuls)};
    const int64_t last = left.rank() - 1;
    return Values{multiplier.multiply(
        b, multiplier.narrow(left, last),
        multiplier.narrow(right, matmul->transposed ? last : last - 1), matmul->transposed)};
  });
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
