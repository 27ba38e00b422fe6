#include "graph/ops/dequantise.h"

#include <cfloat>

#include "loops/views.h"

namespace flambeau {

TensorType Dequantise::infer(Operands& in) const {
  encoding.check();
  const int64_t count = encoding.part_count() - std::ssize(encoding.planes()) + 1;
  const int64_t all = count + (is_reordered ? 1 : 0);
  in.require_count(is_the_programs ? 2 : all, is_the_programs ? 3 : all);
  const Shape& stored = in[kIntegers].shape;
  require(0 <= axis && axis < std::ssize(stored) && std::ssize(stored) >= 2 && depth > 0 &&
              encoding.block > 0 && encoding.packing == Packing::Rows &&
              encoding.format->is_packed() && !encoding.has_totals,
          "expected an axis of the integers, and rows of narrow integers in blocks");
  require(is_the_programs || encoding.block % encoding.format->elements_in_round() == 0,
          "a block's codes must fill whole words");
  require(rotation == Rotation::None || (encoding.block % kPanelWidth == 0 &&
                                         encoding.format->is_integer() && !encoding.has_zeros),
          "a rotated block is a multiple of 16 integers, with no zero point");
  require(!is_the_programs || (count == 2 && !is_reordered && encoding.format->codes != nullptr),
          "a program's weight has plain codes and scales");
  const Shape lines = without(stored, std::ssize(stored) - 1);
  const int64_t unit = encoding.span_of(Part::Scales);
  const Shape padded = joined(lines, {ceil_div(depth, unit) * unit});
  in.assume_type(kIntegers, "integers",
                 {encoding.format->bits() > 8 ? DType::I16 : DType::I8, padded});
  const bool is_narrow = !is_the_programs && is_half(in[kScales].dtype);
  const Types parts = encoding.types(padded, DType::I8, is_narrow ? in[kScales].dtype : DType::F32);
  for (int64_t i = kScales; i < in.count() - (all - count); ++i) {
    TensorType expected =
        is_the_programs && i == kZeros ? TensorType{DType::I32, in[kScales].shape} : parts[i];
    for (int64_t k = 1; is_the_programs && k < std::min(in[i].rank(), expected.rank()); ++k) {
      if (in[i].shape[k].is(1)) expected.shape[k] = 1;
    }
    in.assume_type(i, "part", expected);
  }
  if (is_reordered) {
    in.assume_type(count, "places", {DType::I32, with(lines, std::ssize(lines) - 1, depth)});
  }
  return {dtype, inserted(lines, axis, depth)};
}

Tensor Dequantise::spread(const Tensor& part, const Shape& integers) const {
  return compute(integers, [&](const Index& i) {
    return part(with(i, part.rank() - 1, i.back() / encoding.block));
  });
}

Tensor Dequantise::define(const Tensors& in) const {
  const int64_t last = in[kIntegers].rank() - 1;
  const Shape shape = with(in[kIntegers].shape(), last, depth);
  const auto placed = [&](const Tensor& x) { return move_axis(cast(dtype, x), last, axis); };
  if (is_the_programs) {
    return placed(compute(shape, [&](const Index& i) {
      const Expr zero = std::ssize(in) > kZeros ? spread(in[kZeros], shape)(i) : 0;
      return cast(DType::F32, cast(DType::I32, in[kIntegers](i)) - zero) *
             spread(in[kScales], shape)(i);
    }));
  }
  const Expr rows = element_count(without(shape, last));
  const Tensors parts = mapped(part(in, 0, std::ssize(in) - (is_reordered ? 1 : 0)),
                               [&](const Tensor& x) { return reshape(x, {rows, x.size(-1)}); });
  const Tensor stored = reshape(decode_rows(parts, rows), shape);
  if (!is_reordered) return placed(stored);
  return placed(compute(shape, [&](const Index& i) {
    const Expr place = cast(DType::Index, in.back()(without(i, last - 1)));
    return read_clamped(stored, with(i, last, place));
  }));
}

OperandAxes Dequantise::operand_axes(int64_t sliced, int64_t /*rank*/) const {
  if (sliced != (axis == 0 ? 1 : 0) || is_reordered) return {};
  return mapped(sequence(0, std::max<int64_t>(encoding.part_count(), kZeros + 1)),
                [](int64_t operand) { return std::pair(operand, int64_t{0}); });
}

Tensor Dequantise::decode_rows(const Tensors& parts, const Expr& rows) const {
  const Encoded x(encoding, parts, rows);
  const Tensor integers =
      compute({rows, x.depth()}, [&](const Index& i) { return cast(DType::F32, x.element(i)); });
  const Tensor plain = rotated_back(integers, rotation, encoding.block);
  return compute({rows, depth}, [&](const Index& i) {
    const Index block{i[0], i[1] / encoding.block};
    // Rounding must not take the largest float to infinity.
    const Expr scaled = clamp(plain(i) * x.scale(block), -FLT_MAX, FLT_MAX);
    return encoding.has_zeros ? scaled - x.offset(block) : scaled;
  });
}

}  // namespace flambeau
