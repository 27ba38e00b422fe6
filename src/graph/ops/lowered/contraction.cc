#include "graph/ops/lowered/contraction.h"

#include "expr/dot.h"
#include "graph/ops/matmul.h"

namespace flambeau {
namespace {

DType result_type(const NumberFormat& format, DType words) {
  return format.element ? DType::F32 : widened(words);
}

}  // namespace

TensorType Contraction::infer(Operands& in) const {
  const NumberFormat &a = *left.format, &b = *right.format;
  require(b.is_quantised() ? b.activations == a.name : &a == &b, "cannot multiply ", a.name, " by ",
          b.name);
  require(left.packing == Packing::Rows, "the left operand must be in rows");
  require(columns.type() == DType::Index && !refuted(columns >= 0), columns, " is not a size");
  in.require_count(a.part_count() + b.part_count(), a.part_count() + b.part_count());
  require_matrices(in[0]);
  const Shape& shape = in[0].shape;
  const int64_t last = in[0].rank() - 1;
  const Expr steps = shape[last] * a.steps_in_word();
  if (a.is_quantised()) {
    in.assume(eq(steps % a.steps_in_block(), 0), "expected whole blocks, got ", in[0]);
  }
  const Shape right_shape = joined(part(shape, 0, last - 1), {columns, steps / b.steps_in_word()});
  const Types expected =
      joined(left.part_types(shape, in[0].dtype), right.part_types(right_shape, in[0].dtype));
  for (int64_t i = 0; i < in.count(); ++i) {
    in.assume_type(i, i < a.part_count() ? "left operand" : "right operand", expected[i]);
  }
  return {result_type(a, in[0].dtype), with(shape, last, columns)};
}

Tensor Contraction::define(const Tensors& in) const {
  const Factors x(*this, in);
  const int64_t last = std::ssize(x.batch) + 1;
  return compute(joined(x.batch, {x.left.lines(), columns}), [&](const Index& i) {
    const auto in_left = [&](const Expr& k) { return with(i, last, k); };
    const auto in_right = [&](const Expr& k) { return joined(without(i, last - 1), {k}); };
    const auto sum_of_steps = [&](const Expr& first, const Expr& count) {
      return reduce_over(Combiner::Sum, {count}, [&](const Index& k) {
        const Expr a = x.left.step(in_left(first + k[0])), b = x.right.step(in_right(first + k[0]));
        if (left.format->interleave == 1) return widen(a) * widen(b);
        return x.multiply_add(a, b, cast(x.accumulator(), 0));
      });
    };
    if (!x.is_quantised()) return sum_of_steps(0, x.left.steps());
    const int64_t steps = left.format->steps_in_block();
    return reduce_over(Combiner::Sum, {x.left.steps() / steps}, [&](const Index& block) {
      return x.dequantise(in_left(block[0]), in_right(block[0]),
                          sum_of_steps(block[0] * steps, steps));
    });
  });
}

// Panels and quantised parts are made to be read in order, so nothing is gained by inlining them.
Access Contraction::access(int64_t operand) const {
  const bool is_packed = operand >= left.format->part_count() && right.packing == Packing::Panels;
  return is_packed || left.format->is_quantised() ? Access::Stored : Access::Hot;
}

Cost Contraction::cost(const Tensors& in) const {
  return cost_of(2 * element_count(in[0].shape()) * left.format->interleave * columns, in);
}

Factors::Factors(const Contraction& op, const Tensors& in)
    : batch(part(in[0].shape(), 0, in[0].rank() - 2)),
      left(op.left, part(in, 0, op.left.format->part_count()), in[0].size(-2)),
      right(op.right, part(in, op.left.format->part_count()), op.columns),
      result(result_type(*op.left.format, in[0].dtype())) {}

Expr Factors::multiply_add(const Expr& a, const Expr& b, const Expr& sum) const {
  const std::optional<DType> ours = left.format().element, theirs = right.format().element;
  if (ours && theirs && left.format().interleave > 1) return dot({*ours, *theirs}, {a}, b, sum);
  return combine(Combiner::Sum, sum, a * b);
}

Expr Factors::dequantise(const Index& in_left, const Index& in_right, const Expr& sum) const {
  const Expr offset = left.sum(in_left) * right.format().zero_point();
  return cast(DType::F32, sum - offset) * widen(right.scale(in_right)) * widen(left.scale(in_left));
}

}  // namespace flambeau
