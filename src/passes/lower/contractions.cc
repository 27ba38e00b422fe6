// Lowers matmuls and convolutions to contractions, in the number format that the plan allows.
#include "passes/lower/contractions.h"

#include "graph/ops/lowered/bfloat16.h"
#include "loops/views.h"
#include "passes/lower/convolutions.h"
#include "passes/lower/winograd.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// A CPU's microkernel would convert each half-precision element of the left operand once for every
/// panel. So that operand is stored in float32, usually by the kernel that computes it.
Tensors left_operand(const Value& x, const NumberFormat& format, bool packs) {
  return rounded_parts(format, packs && !format.element ? widen(x) : Tensor(x), x.rank() - 1);
}

Value lower_matmul(Builder& b, const Matmul& matmul, const Values& in, const NumberFormat& format,
                   bool packs) {
  const Value &left = in[Matmul::kLeft], &right = in[Matmul::kRight];
  const int64_t last = left.rank() - 1;
  const Contraction op{.columns = oriented(right.shape(), matmul.transposed).back(),
                       .left = {&format},
                       .right = {&format, matmul.transposed ? Packing::Rows : Packing::Columns}};
  return emit_contraction(b, op, left_operand(left, format, packs),
                          packed_parts(format, right, matmul.transposed ? last : last - 1), packs);
}

Value lower_grouped(Builder& b, const Values& in, const NumberFormat& format, bool packs) {
  using enum GroupedMatmul::Operand;
  const Contraction op{in[kRight].size(2), {&format}, {&format, Packing::Columns}};
  return emit_contraction(b, op, left_operand(in[kLeft], format, packs),
                          packed_parts(format, in[kRight], 1), packs, {in[kEnds]});
}

/// With this few rows, packing a matrix would take longer than multiplying by it.
constexpr int64_t kMostRowsUnpacked = 4;

/// Reads the right matrix once, in memory order.
Value multiply_unpacked(Builder& b, const Matmul& matmul, const Values& in) {
  constexpr int64_t kRowsAtOnce = 32;
  const Tensor left = widen(in[Matmul::kLeft]), right = widen(in[Matmul::kRight]);
  const int64_t last = left.rank() - 1;
  const Shape batch = part(left.shape(), 0, last - 1);
  const auto in_batch = [&](const Index& i, const Expr& row, const Expr& column) {
    return joined(part(i, 0, last - 1), {row, column});
  };
  if (matmul.transposed) {
    const Value turned =
        b.emit(compute(joined(batch, {right.size(-2), left.size(-2)}), [&](const Index& i) {
          return reduce_over(Combiner::Sum, {left.size(-1)}, [&](const Index& k) {
            return left(in_batch(i, i[last], k[0])) * right(in_batch(i, i[last - 1], k[0]));
          });
        }));
    return b.emit(transpose(turned, last - 1, last));
  }
  const Shape pieces{ceil_div(left.size(-1), kRowsAtOnce), left.size(-2), right.size(-1)};
  const Value sums = b.emit(compute(joined(batch, pieces), [&](const Index& i) {
    const Expr first = i[last - 1] * kRowsAtOnce;
    return reduce_over(Combiner::Sum, {min(left.size(-1) - first, kRowsAtOnce)},
                       [&](const Index& k) {
                         return left(in_batch(i, i[last], first + k[0])) *
                                right(in_batch(i, first + k[0], i.back()));
                       });
  }));
  return b.emit(squeeze(reduce(Combiner::Sum, sums, {last - 1}), {last - 1}));
}

}  // namespace

// Only float32 is ever rounded. Bfloat16 operands lose nothing in a format of bfloat16.
const NumberFormat& ContractionPlan::format_for(DType dtype, const NumberFormat* allowed) const {
  if (has_amx && dtype == DType::BF16) return number_format("bf16x2");
  return dtype == DType::F32 || dtype == allowed->element ? *allowed : number_format("full");
}

Tensors rounded_parts(const NumberFormat& format, const Tensor& x, int64_t axis) {
  if (!format.element) return {x};
  return mapped(format.pieces(), [&](Piece piece) {
    return padded_to_multiple(Tensor(x.shape(), piece_of(x.element(), piece)), format.interleave,
                              axis);
  });
}

Tensors packed_parts(const NumberFormat& format, const Tensor& x, int64_t axis) {
  return mapped(rounded_parts(format, x, axis),
                [&](const Tensor& part) { return format.encode(part, axis)[0]; });
}

Value emit_contraction(Builder& b, Contraction op, const Tensors& left, Tensors right, bool packs,
                       const Tensors& ends) {
  if (packs) {
    const Pack pack{op.right.packing == Packing::Rows};
    op.right.packing = Packing::Panels;
    for (Tensor& part : right) {
      // Scales that are all the same need no memory.
      const bool is_uniform = &part != right.data() && part.element().kind() == Kind::Const;
      part = is_uniform ? full(pack.define({part}).shape(), part.element()) : b.emit(pack, {part});
    }
  }
  op.grouped = !ends.empty();
  return b.emit(op, joined(joined(left, right), ends));
}

Module lower_contractions(Module module, const ContractionPlan& plan) {
  const ValueSet is_constant = constants_of(module);
  const ValueSet discretised = discretised_values(module.main);
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    const auto is_empty = [](const Value& value) { return element_count(value.shape()).is(0); };
    if (std::ranges::any_of(node.inputs, is_empty)) return std::nullopt;
    if (const auto* conv = node.as<Conv>()) {
      const ConvolutionPlan chosen{
          .format = &plan.format_for(node.inputs[Conv::kData].dtype(), plan.convolutions),
          .packs_weights = plan.packs_weights,
          // Transforming a weight that is not constant would cost too much on each call.
          .allows_winograd = plan.packs_weights &&
                             is_constant.contains(node.inputs[Conv::kWeight]) &&
                             !discretised.contains(node.output()),
          .prefers_size = plan.prefers_size};
      return Values{lower_convolution(b, *conv, node.inputs, chosen)};
    }
    if (node.is<GroupedMatmul>()) {
      // Packing on each call would read every group's matrix.
      const bool packs =
          plan.packs_weights && is_constant.contains(node.inputs[GroupedMatmul::kRight]);
      const NumberFormat& format =
          packs ? plan.format_for(node.inputs[0].dtype(), plan.matmuls) : number_format("full");
      return Values{lower_grouped(b, node.inputs, format, packs)};
    }
    const auto* matmul = node.as<Matmul>();
    if (matmul == nullptr || proved(node.output().size(-1) < kFewestColumns)) return std::nullopt;
    const NumberFormat& format = plan.format_for(node.inputs[Matmul::kLeft].dtype(), plan.matmuls);
    if (plan.packs_weights && !format.element && is_float(node.output().dtype()) &&
        !is_constant.contains(node.inputs[Matmul::kRight]) &&
        proved(node.output().size(-2) <= kMostRowsUnpacked)) {
      return Values{multiply_unpacked(b, *matmul, node.inputs)};
    }
    return Values{lower_matmul(b, *matmul, node.inputs, format, plan.packs_weights)};
  });
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
