// The operators of quantised models. Each is written as `(integers - zero) * scale`, which
// passes/quantise/find_dequantise.cc finds again, so that weights stay integers.
#include "frontend/aten/products.h"
#include "frontend/onnx/ops/families.h"

namespace flambeau::onnx {
namespace {

using MaybeTensor = std::optional<Tensor>;

Tensor centred(Builder& b, const Tensor& q, const MaybeTensor& zero, DType dtype = DType::I32) {
  if (!zero) return cast(dtype, q);
  return {q.shape(), cast(dtype, q.element()) -
                         aten::broadcast_to(b, cast(dtype, *zero), q.shape()).element()};
}

/// A scale or a zero point of one element, or of one for each position along `axis` of `x`.
Tensor along_axis(const Tensor& given, const Tensor& x, int64_t axis) {
  if (given.rank() > 1) return given;
  return element_count(given.shape()).is(1)
             ? reshape(given, {})
             : aten::along(given, checked_axis(axis, x.rank()), x.rank());
}
MaybeTensor along_axis(const MaybeTensor& given, const Tensor& x, int64_t axis) {
  return given ? along_axis(*given, x, axis) : given;
}

/// The same by the node's attributes, which may also give one for each block along the axis.
Tensor spread_over(Operation& op, const Tensor& given, const Tensor& x, int64_t axis) {
  const int64_t block = op.integer("block_size", 0);
  if (element_count(given.shape()).is(1)) return reshape(given, {});
  if (block <= 0) return along_axis(given, x, axis);
  axis = checked_axis(axis, x.rank());
  const Tensor each = aten::with_shape(
      op.b, given, with(x.shape(), axis, ceil_div(x.size(axis), std::min(block, kElements.most))));
  return compute(x.shape(), [&](const Index& i) { return each(with(i, axis, i[axis] / block)); });
}
MaybeTensor spread_over(Operation& op, const MaybeTensor& given, const Tensor& x, int64_t axis) {
  return given ? spread_over(op, *given, x, axis) : given;
}

/// Rounds `steps`, adds the zero point, and clamps to the range of `bits` bits.
Tensor saturated(Builder& b, const Tensor& steps, const MaybeTensor& zero, DType dtype,
                 int64_t bits) {
  const Expr offset =
      zero ? aten::broadcast_to(b, cast(steps.dtype(), *zero), steps.shape()).element()
           : cast(steps.dtype(), 0);
  if (is_float(dtype)) {
    return transform(steps, [&](const Expr& e) {
      return cast(dtype, clamp(e + offset, lowest_value(dtype), highest_value(dtype)));
    });
  }
  const double levels = std::ldexp(1, static_cast<int>(bits)),
               least = is_unsigned(dtype) ? 0 : -levels / 2;
  return transform(steps, [&](const Expr& e) {
    return cast(dtype, clamp(round(e) + offset, least, least + levels - 1));
  });
}

Tensor in_steps(Builder& b, const Tensor& x, const Tensor& scale) {
  const DType working = is_float(scale.dtype()) ? scale.dtype() : DType::F32;
  return widen(aten_result(b, "div",
                           {{"self", cast(working, x)},
                            {"other", aten::broadcast_to(b, cast(working, scale), x.shape())}}));
}

Outputs quantise(Operation& op) {
  constexpr ElementType kByte{2};
  const Tensor x = op.tensor(0), scale = op.tensor(1);
  const int64_t axis = op.integer("axis", 1);
  const ElementType asked{op.integer("output_dtype", 0)}, stored = op.has(2) ? op.input(2).stored_as
                                                                   : asked.code != 0 ? asked
                                                                                     : kByte;
  const DType dtype = op.has(2) ? op.tensor(2).dtype() : stored.unpacked().value_or(DType::Bool);
  if (dtype == DType::Bool) refuse({"a supported type of integers", stored.name()});
  if (!op.flag("saturate", true) && is_float(dtype)) refuse({"saturate=1", "saturate=0"});
  const Tensor steps = in_steps(
      op.b, x, spread_over(op, cast(op.dtype("precision", scale.dtype()), scale), x, axis));
  return saturated(op.b, steps, spread_over(op, op.optional(2), x, axis), dtype,
                   stored.code != 0 ? stored.bits() : 8 * size_of(dtype));
}

Outputs dequantise(Operation& op) {
  const Tensor q = op.tensor(0), scale = op.tensor(1);
  const int64_t axis = op.integer("axis", 1);
  return cast(op.dtype("output_dtype", scale.dtype()),
              dequantised(op.b, q, spread_over(op, widen(scale), q, axis),
                          spread_over(op, op.optional(2), q, axis)));
}

/// A zero point has one element, or one for each row of the left operand or column of the right.
Tensor integer_product(Builder& b, const Tensor& left, const MaybeTensor& left_zero,
                       const Tensor& right, const MaybeTensor& right_zero) {
  require(left.rank() > 0 && right.rank() > 0, "expected vectors or matrices");
  return aten::matmul(b, b.emit(centred(b, left, along_axis(left_zero, left, -2))),
                      b.emit(centred(b, right, along_axis(right_zero, right, -1))));
}

Tensor integer_convolution(Operation& op, const Tensor& x, const MaybeTensor& zero,
                           const Tensor& weight, const MaybeTensor& weight_zero) {
  const MaybeTensor one = zero ? MaybeTensor(aten::view_as(op.b, *zero, {})) : zero;
  return convolve(op, x, op.b.emit(centred(op.b, weight, along_axis(weight_zero, weight, 0))),
                  std::nullopt, one ? one->element() : 0,
                  [&](const Tensor& padded) { return centred(op.b, padded, one); });
}

/// Rounds `steps`, and adds the zero point that `zero_input` has. Without one, the type is `usual`.
Tensor requantised(Operation& op, const Tensor& steps, int64_t zero_input, DType usual) {
  const DType dtype = op.has(zero_input) ? op.tensor(zero_input).dtype() : usual;
  return saturated(op.b, steps, along_axis(op.optional(zero_input), steps, -2), dtype,
                   8 * size_of(dtype));
}

/// As ONNX Runtime does it, the three scales become one factor before they meet the sums.
Tensor scaled_sums(Operation& op, const Tensor& sums, const Tensor& scale,
                   const Tensor& other_scale, const MaybeTensor& result_scale) {
  Tensor factor = times(op, widen(scale), widen(other_scale));
  if (result_scale) {
    factor = op.b.emit(op.aten("div", {{"self", factor}, {"other", widen(*result_scale)}}));
  }
  return times(op, cast(DType::F32, sums), factor);
}

Outputs linear_product(Operation& op) {
  const Tensor left = op.tensor(0), right = op.tensor(3),
               sums = integer_product(op.b, left, op.optional(2), right, op.optional(5));
  return requantised(
      op,
      scaled_sums(op, sums, along_axis(op.tensor(1), left, -2), along_axis(op.tensor(4), sums, -1),
                  along_axis(op.tensor(6), sums, -2)),
      7, left.dtype());
}

Outputs linear_general_product(Operation& op) {
  const auto operand = [&](int64_t input, const char* flag) {
    return op.flag(flag) ? aten::transposed(op.tensor(input, 2, 2)) : op.tensor(input, 2, 2);
  };
  const Tensor sums = plus(op,
                           integer_product(op.b, operand(0, "transA"), op.optional(2),
                                           operand(3, "transB"), op.optional(5)),
                           op.optional(6));
  const Tensor y = scaled_sums(op, sums, times(op, op.tensor(1), op.real("alpha", 1)), op.tensor(4),
                               op.optional(7));
  return op.has(7) ? requantised(op, y, 8, op.tensor(0).dtype()) : y;
}

Outputs linear_convolution(Operation& op) {
  const Tensor x = op.tensor(0),
               products = integer_convolution(op, x, op.optional(2), op.tensor(3), op.optional(5));
  const Tensor sums = plus(op, products, along_axis(op.optional(8), products, 1));
  return requantised(
      op, scaled_sums(op, sums, op.tensor(1), along_axis(op.tensor(4), sums, 1), op.tensor(6)), 7,
      x.dtype());
}

/// The float operator `name`, between quantised tensors. Each operand is three inputs in a row,
/// from one of `operands` on: its integers, its scale and its zero point. The result's grid is at
/// `grid`.
Tensor between_grids(Operation& op, const char* name, const Ints& operands, int64_t grid,
                     const Tensors& leading = {}) {
  const Tensors floats = mapped(operands, [&](int64_t first) -> Tensor {
    const Tensor q = op.tensor(first);
    return op.b.emit(dequantised(op.b, q, along_axis(op.tensor(first + 1), q, 1),
                                 along_axis(op.optional(first + 2), q, 1)));
  });
  const bool is_channels_last = op.flag("channels_last") && floats.at(0).rank() > 2;
  const int64_t last = floats.at(0).rank() - 1;
  const Tensor y = is_channels_last
                       ? move_axis(op.as(name, {move_axis(floats[0], last, 1)}), 1, last)
                       : op.as(name, joined(leading, floats));
  return requantised(op, in_steps(op.b, op.b.emit(y), along_axis(op.tensor(grid), y, 1)), grid + 1,
                     op.tensor(operands[0]).dtype());
}

Convert quantised(const char* name, int64_t operands) {
  return [=](Operation& op) {
    return between_grids(op, name, part(Ints{0, 3}, 0, operands), 3 * operands);
  };
}

Outputs quantised_concat(Operation& op) {
  return between_grids(
      op, "Concat", mapped(sequence(0, op.input_count() / 3), [](int64_t k) { return 2 + 3 * k; }),
      0);
}

Outputs quantise_and_multiply(Operation& op) {
  const Tensors q = quantise_by_range(op.b, op.tensor(0));
  return plus(op,
              quantised_product(op.b, q[0], q[1], q[2], op.tensor(1), op.tensor(2), op.optional(3)),
              op.optional(4));
}

Outputs integer_product_as_floats(Operation& op) {
  const Tensor y = quantised_product(op.b, op.tensor(0), op.tensor(2), op.optional(4), op.tensor(1),
                                     op.tensor(3), op.optional(5));
  return plus(op, cast(op.tensor(2).dtype(), y), op.optional(6));
}

/// The first `count` codes along the last axis of `bytes`, which has the lower bits first.
Tensor unpacked_codes(Builder& b, const Tensor& bytes, int64_t bits, const Expr& count) {
  require(bits == 2 || bits == 4 || bits == 8, "expected 2, 4 or 8 bits, got ", bits);
  const int64_t last = bytes.rank() - 1, each = 8 / bits;
  b.assume(count <= bytes.size(last) * each, "there are too few bytes for {} codes", {count});
  return b.emit(compute(with(bytes.shape(), last, count), [&](const Index& i) {
    return (bytes(with(i, last, i[last] / each)) >> cast(DType::U8, i[last] % each * bits)) &
           ((1 << bits) - 1);
  }));
}

Outputs product_with_blocks(Operation& op) {
  op.ignore("accuracy_level");  // It only permits narrower activations.
  const Tensor x = op.tensor(0, 1);
  const int64_t bits = op.integer("bits", 4), block = op.integer("block_size");
  const Shape shape = checked_shape(op.b, {op.integer("N"), op.integer("K")});
  require(0 < block && block <= INT32_MAX, "the block size is ", block);
  const Expr blocks = ceil_div(shape[1], block);
  const auto rows = [&](int64_t input) {
    return aten::view_as(op.b, op.tensor(input), {shape[0], -1});
  };
  const Tensor codes = unpacked_codes(op.b, rows(1), bits, shape[1]);
  const MaybeTensor groups =
      op.has(4)
          ? MaybeTensor(aten::checked_positions(
                op.b,
                op.aten(
                    "narrow",
                    {{"self", op.tensor(4, 1, 1)}, {"dim", 0}, {"start", 0}, {"length", shape[1]}}),
                blocks))
          : std::nullopt;
  const auto spread = [&](const Tensor& given) {
    const Tensor each = aten::with_shape(op.b, given, {shape[0], blocks});
    return groups ? aten::take_along(each, 1, *groups)
                  : compute(shape, [&](const Index& i) { return each({i[0], i[1] / block}); });
  };
  const Tensor zeros = !op.has(3) ? full({}, cast(DType::U8, 1 << (bits - 1)))
                                  : spread(is_float(op.tensor(3).dtype())
                                               ? rows(3)
                                               : unpacked_codes(op.b, rows(3), bits, blocks));
  const Tensor weight = op.b.emit(dequantised(op.b, codes, widen(spread(rows(2))), zeros));
  return cast(x.dtype(), aten::linear(op.b, widen(x), weight, op.optional(5)));
}

Outputs gather_from_blocks(Operation& op) {
  const Binding data = op.input(0);
  const int64_t bits = op.integer("bits", 4), last = op.tensor(0, 1).rank() - 1;
  const bool is_packed = data.stored_as.bits() >= 8 || data.stored_as.code == 0;
  const Tensor scales = op.tensor(2, last + 1, last + 1);
  const Tensor q =
      is_packed ? unpacked_codes(op.b, data.tensor(), bits, data.tensor().size(last) * 8 / bits)
                : data.tensor();
  const int64_t axis = op.integer("quantize_axis", 1), rows = op.axis("gather_axis", q.rank(), 0);
  MaybeTensor zeros = op.optional(3);
  if (is_packed) {
    zeros = zeros ? unpacked_codes(op.b, aten::at_least(1, *zeros), bits, scales.size(last))
                  : full({}, cast(DType::U8, 1 << (bits - 1)));
  }
  const Tensor table = dequantised(op.b, q, spread_over(op, widen(scales), q, axis),
                                   spread_over(op, zeros, q, axis));
  return cast(scales.dtype(),
              aten::take_along(table, rows,
                               aten::checked_positions(op.b, op.tensor(1), q.size(rows),
                                                       aten::Negatives::FromEnd)));
}

}  // namespace

Tensor dequantised(Builder& b, const Tensor& q, const Tensor& scale, const MaybeTensor& zero) {
  const DType dtype = widened(scale.dtype());
  const bool is_whole = !is_float(q.dtype()) && !(zero && is_float(zero->dtype()));
  const Expr steps = centred(b, q, zero, is_whole ? DType::I32 : dtype).element();
  return {q.shape(),
          cast(scale.dtype(),
               cast(dtype, steps) * aten::broadcast_to(b, widen(scale), q.shape()).element())};
}

Tensors quantise_by_range(Builder& b, const Tensor& x) {
  // The last axis goes first, which reads memory in order whatever layout `x` is given.
  const auto extreme = [&](Combiner combiner) {
    const Tensor all = aten::at_least(1, widen(x)),
                 lines = b.emit(reduce(combiner, all, {all.rank() - 1}));
    const Tensor found = b.emit(reshape(reduce(combiner, lines, aten::every_axis(all)), {}));
    return combine(combiner, found.element(), cast(all.dtype(), 0));
  };
  const Expr low = extreme(Combiner::Min), high = extreme(Combiner::Max);
  const Tensor scale = b.emit(Tensor({}, select(eq(low, high), 1, (high - low) / 255)));
  const Tensor zero =
      b.emit(Tensor({}, cast(DType::U8, clamp(round(-low / scale.element()), 0, 255))));
  return {b.emit(saturated(b, in_steps(b, x, scale), zero, DType::U8, 8)), scale, zero};
}

Tensor quantised_product(Builder& b, const Tensor& left, const Tensor& left_scale,
                         const MaybeTensor& left_zero, const Tensor& right,
                         const Tensor& right_scale, const MaybeTensor& right_zero) {
  const Tensor sums = integer_product(b, left, left_zero, right, right_zero);
  const Tensor scale = b.emit(aten_result(b, "mul",
                                          {{"self", widen(along_axis(left_scale, left, -2))},
                                           {"other", widen(along_axis(right_scale, sums, -1))}}));
  return b.emit(dequantised(b, sums, scale, std::nullopt));
}

Converters quantisation() {
  using O = Operation&;
  return {
      {"QuantizeLinear ms.QuantizeLinear", quantise},
      {"DequantizeLinear ms.DequantizeLinear", dequantise},
      {"DynamicQuantizeLinear", [](O op) { return quantise_by_range(op.b, op.tensor(0)); }},
      {"MatMulInteger",
       [](O op) {
         return integer_product(op.b, op.tensor(0), op.optional(2), op.tensor(1), op.optional(3));
       }},
      {"ConvInteger",
       [](O op) {
         return integer_convolution(op, op.tensor(0), op.optional(2), op.tensor(1), op.optional(3));
       }},
      {"QLinearMatMul", linear_product},
      {"QLinearConv", linear_convolution},
      {"ms.QGemm", linear_general_product},
      {"ms.DynamicQuantizeMatMul", quantise_and_multiply},
      {"ms.MatMulIntegerToFloat", integer_product_as_floats},
      {"ms.MatMulNBits", product_with_blocks},
      {"ms.GatherBlockQuantized", gather_from_blocks},
      {"ms.QLinearAdd", quantised("Add", 2)},
      {"ms.QLinearMul", quantised("Mul", 2)},
      {"ms.QLinearSigmoid", quantised("Sigmoid", 1)},
      {"ms.QLinearLeakyRelu", quantised("LeakyRelu", 1)},
      {"ms.QLinearAveragePool", quantised("AveragePool", 1)},
      {"ms.QLinearGlobalAveragePool", quantised("GlobalAveragePool", 1)},
      {"ms.QLinearSoftmax",
       [](O op) { return op.set_default("axis", -1), between_grids(op, "Softmax", {0}, 3); }},
      {"ms.QLinearWhere",
       [](O op) { return between_grids(op, "Where", {1, 4}, 7, {op.tensor(0)}); }},
      {"ms.QLinearConcat", quantised_concat},
  };
}

}  // namespace flambeau::onnx
