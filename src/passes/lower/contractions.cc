// Lowers matmuls and convolutions to contractions, in the number format that the plan allows.
#include "passes/lower/contractions.h"

#include "loops/views.h"
#include "passes/lower/convolutions.h"
#include "passes/lower/winograd.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// Only float32 is ever rounded. A format that loses nothing of an operand serves it too.
const NumberFormat& format_for(DType dtype, const NumberFormat* allowed) {
  return dtype == DType::F32 || dtype == allowed->element ? *allowed : number_format("full");
}

Value lower_matmul(Builder& b, const Matmul& matmul, const Values& in, const NumberFormat& format,
                   bool for_gpu) {
  const Value &left = in[Matmul::kLeft], &right = in[Matmul::kRight];
  const int64_t last = left.rank() - 1;
  const Contraction op{.columns = oriented(right.shape(), matmul.transposed).back(),
                       .left = {&format},
                       .right = {&format, matmul.transposed ? Packing::Rows : Packing::Columns}};
  return emit_contraction(b, op, {format.encode(left, last)},
                          {format.encode(right, matmul.transposed ? last : last - 1)}, !for_gpu);
}

}  // namespace

Value emit_contraction(Builder& b, Contraction op, const Tensors& left, Tensors right, bool packs) {
  if (packs) {
    const Pack pack{op.right.packing == Packing::Rows};
    op.right.packing = Packing::Panels;
    for (Tensor& part : right) {
      // Scales that are all the same need no memory.
      const bool is_uniform = &part != right.data() && part.element().kind() == Kind::Const;
      part = is_uniform ? full(pack.define({part}).shape(), part.element()) : b.emit(pack, {part});
    }
  }
  return b.emit(op, joined(left, right));
}

Module lower_contractions(Module module, const ContractionPlan& plan) {
  const Values constants = constants_of(module);
  const ValueSet is_constant(constants.begin(), constants.end());
  const ValueSet discretised = discretised_values(module.main);
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    const auto is_empty = [](const Value& value) { return element_count(value.shape()).is(0); };
    if (std::ranges::any_of(node.inputs, is_empty)) return std::nullopt;
    if (const auto* conv = node.as<Conv>()) {
      const ConvolutionPlan chosen{
          .format = &format_for(node.inputs[Conv::kData].dtype(), plan.convolutions),
          .for_gpu = plan.for_gpu,
          // Winograd's filters would cost too much to make on each call.
          .allows_winograd = !plan.for_gpu && is_constant.contains(node.inputs[Conv::kWeight]) &&
                             !discretised.contains(node.output())};
      return Values{lower_convolution(b, *conv, node.inputs, chosen)};
    }
    const auto* matmul = node.as<Matmul>();
    if (matmul == nullptr || proved(node.output().size(-1) < kFewestColumns)) return std::nullopt;
    const NumberFormat& format = format_for(node.inputs[Matmul::kLeft].dtype(), plan.matmuls);
    return Values{lower_matmul(b, *matmul, node.inputs, format, plan.for_gpu)};
  });
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
