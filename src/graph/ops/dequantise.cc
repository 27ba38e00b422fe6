#include "graph/ops/dequantise.h"

#include <cfloat>

#include "graph/ops/lowered/quantise.h"
#include "loops/views.h"

namespace flambeau {

TensorType Dequantise::infer(Operands& in) const {
  const bool broadcasts = is_the_programs();
  in.require_count(broadcasts ? 2 : encoding.part_count(), broadcasts ? 3 : encoding.part_count());
  const Shape& stored = in[kIntegers].shape;
  require(0 <= axis && axis < std::ssize(stored) && depth > 0 && encoding.block > 0 &&
              encoding.packing == Packing::Rows && encoding.format->is_packed(),
          "expected an axis of the integers, and rows of narrow integers in blocks");
  const Shape lines = without(stored, std::ssize(stored) - 1);
  const Shape padded = joined(lines, {ceil_div(depth, encoding.block) * encoding.block});
  in.assume_type(kIntegers, "integers",
                 {encoding.format->bits() > 8 ? DType::I16 : DType::I8, padded});
  const Types parts = encoding.types(padded, DType::I8, broadcasts ? DType::F32 : DType::BF16);
  for (int64_t i = kScales; i < in.count(); ++i) {
    TensorType expected =
        broadcasts && i == kZeros ? TensorType{DType::I32, in[kScales].shape} : parts[i];
    for (int64_t k = 1; broadcasts && k < std::min(in[i].rank(), expected.rank()); ++k) {
      if (in[i].shape[k].is(1)) expected.shape[k] = 1;
    }
    in.assume_type(i, "part", expected);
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
  if (is_the_programs()) {
    return placed(compute(shape, [&](const Index& i) {
      const Expr zero = std::ssize(in) > kZeros ? spread(in[kZeros], shape)(i) : 0;
      return cast(DType::F32, cast(DType::I32, in[kIntegers](i)) - zero) *
             spread(in[kScales], shape)(i);
    }));
  }
  const Expr rows = element_count(without(shape, last));
  const Tensors parts = mapped(in, [&](const Tensor& x) { return reshape(x, {rows, x.size(-1)}); });
  return placed(reshape(decode_rows(encoding, parts, {rows, depth}), shape));
}

OperandAxes Dequantise::operand_axes(int64_t sliced, int64_t /*rank*/) const {
  if (sliced != (axis == 0 ? 1 : 0)) return {};
  return {{kIntegers, 0}, {kScales, 0}, {kZeros, 0}};
}

Tensor decode_rows(const Encoding& encoding, const Tensors& parts, const Shape& shape) {
  const Encoded x(encoding, parts, shape[0]);
  const int64_t pieces = rotated_pieces(*encoding.format, encoding.block);
  const Tensor integers = compute({shape[0], x.depth()},
                                  [&](const Index& i) { return cast(DType::F32, x.element(i)); });
  const Tensor plain = rotate(integers, encoding.block, pieces);
  return compute(shape, [&](const Index& i) {
    // Rounding must not take the largest float to infinity.
    return clamp(plain(i) * widen(x.scale({i[0], i[1] / encoding.block})), -FLT_MAX, FLT_MAX);
  });
}

}  // namespace flambeau
