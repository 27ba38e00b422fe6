// Lowers each layer whose weight is a Dequantise to a contraction of integers. A weight that
// `quantize` has rounded is multiplied by activations that are quantised on each call. For a weight
// that the program itself has quantised, the left operand depends on the activations:
//   activations                            left operand
//   8-bit, per-filter weight scales        the 8-bit integers, in one exact int32 sum
//   8-bit, weight scales in blocks of K    the integers minus their zero point, in blocks
//   floats, with `quantize`                int16, in blocks
//   floats                                 the floats, so that nothing is rounded
#include "expr/traverse.h"
#include "graph/formulas.h"
#include "loops/views.h"
#include "passes/lower/layer.h"
#include "passes/lower/winograd.h"
#include "passes/passes.h"
#include "passes/quantise/affine.h"

namespace flambeau {
namespace {

/// A sum of more uint8 x int8 products than this might overflow an int32.
constexpr int64_t kDeepestExactSum = INT32_MAX / (255 * 128);

/// The element of `x` at index `line` of the first axis. `x` must depend on no other axis.
Expr of_line(const Tensor& x, const Expr& line) { return x(with(Index(x.rank()), 0, line)); }

/// The parts of a layer's activations, as the rows of its left matrix.
Tensors encode_activations(Builder& b, const Layer& layer, const Encoding& encoding,
                           Rotation rotation, int64_t padding) {
  const int64_t block = encoding.block;
  Tensors parts;
  if (encoding.format->is_integer()) {
    const Shape pixels = without(layer.data.shape(), layer.data.rank() - 1);
    const Values made =
        b.emit_all(Quantise{encoding.format, layer.channels(), block, rotation}, {layer.data});
    parts = tensors_of(made);
    if (encoding.has_totals) {
      const Encoded x({encoding.format, Packing::Rows, block}, parts, made[0].size(0));
      const Tensor sums =
          over_runs(Combiner::Sum,
                    compute(made[0].shape(), [&](const Index& i) { return x.element(i); }), block);
      parts.push_back(b.emit(compute(
          sums.shape(), [&](const Index& i) { return cast(DType::F32, sums(i)) * x.scale(i); })));
    }
    for (Tensor& x : parts) x = reshape(x, joined(pixels, {layer.groups() * x.size(1)}));
  } else {
    parts = {layer.widened_data(layer.data, padding)};
  }
  for (Tensor& x : parts) x = layer.rows(b, x);
  if (encoding.format->is_integer() || block == 0) return parts;
  const Shape& shape = parts[0].shape();
  return joined(
      parts, {full(with(shape, std::ssize(shape) - 1, shape.back() / block), cast(DType::F32, 1))});
}

/// The parts of a weight, with its integers packed into words.
Tensors in_words(const Encoding& encoding, const Tensors& parts) {
  const Tensors planes = encoding.format->encode(parts[0], parts[0].rank() - 1);
  return joined(with(parts, 0, planes[0]), part(planes, 1));
}

Value multiply_rounded(Builder& b, const Layer& layer, const Node& weight) {
  const Dequantise& op = *weight.as<Dequantise>();
  const Encoding& right = op.encoding;
  const Encoding left{
      .format = activations_for(right), .block = right.block, .has_totals = right.has_zeros};
  const Tensors rows = encode_activations(b, layer, left, op.rotation, right.unit());
  const Tensors columns =
      mapped(in_words(right, tensors_of(weight.inputs)),
             [&](const Tensor& x) -> Tensor { return b.emit(layer.columns(x)); });
  return layer.finish(b, layer.multiply(b, left, rows, right, columns));
}

Value by_winograd(Builder& b, int64_t side, const Layer& layer, const Node& weight) {
  const Encoding& encoding = weight.as<Dequantise>()->encoding;
  const Tensors taps = mapped(weight.inputs, [](const Value& x) {
    return transpose(reshape(x, {x.size(0), 9, x.size(3)}), 0, 1);
  });
  const WinogradWindows op{side, layer.im2col.conv().padding};
  return layer.finish(b, emit_compact_winograd(b, op, layer.data, weight.output(), encoding,
                                               in_words(encoding, taps)));
}

/// The dequantised embedding table. If it is tied to a matmul's weight, it is read from the packed
/// words that the matmul reads, so that it is stored once. Codes of a few bits are packed too.
Tensor table_of(Builder& b, const Node& table, bool is_multiplied) {
  const Dequantise& op = *table.as<Dequantise>();
  const bool is_packable = op.axis == 1 && !op.is_reordered && !op.is_the_programs;
  if (!is_packable || (!is_multiplied && op.encoding.format->bits() >= 8)) {
    return op.define(tensors_of(table.inputs));
  }
  const Shape& shape = table.output().shape();
  const Tensors parts =
      mapped(in_words(op.encoding, tensors_of(table.inputs)), [&](const Tensor& x) {
        return squeeze(b.emit(Im2col(Conv(), shape, shape).columns(x)), {0});
      });
  return cast(op.dtype, op.decode_rows(parts, shape[0]));
}

Affine affine_of(const Node& weight) {
  const Dequantise& op = *weight.as<Dequantise>();
  const Shape& shape = weight.inputs[Dequantise::kIntegers].shape();
  const bool has_zeros = std::ssize(weight.inputs) > Dequantise::kZeros;
  return {weight.inputs[Dequantise::kIntegers],
          has_zeros ? op.spread(weight.inputs[Dequantise::kZeros], shape)
                    : full(shape, cast(DType::I32, 0)),
          op.spread(weight.inputs[Dequantise::kScales], shape)};
}

/// A layer whose weight the program itself has quantised.
class IntegerLayer {
 public:
  IntegerLayer(Builder& b, const Weights& weights, Layer layer, const Node& weight, DType result)
      : b_(b),
        weights_(weights),
        layer_(std::move(layer)),
        w_(affine_of(weight)),
        result_(result),
        bits_(weight.as<Dequantise>()->encoding.format->bits()),
        largest_(weight.as<Dequantise>()->largest),
        has_zero_(std::ssize(weight.inputs) > Dequantise::kZeros),
        is_by_line_(w_.is_by_line()),
        run_(w_.run()) {}

  /// Returns nothing for a layer with an integer result that cannot be one exact sum of 8-bit
  /// products.
  std::optional<Value> lower(const QuantisePlan& plan) {
    const std::optional<Affine> x = layer_.ends.empty() ? activations() : std::nullopt;
    const bool is_exact =
        x && is_by_line_ && proved(element_count(part(w_.integers.shape(), 1)) <= kDeepestExactSum);
    if (!is_exact && result_ != DType::F32) return std::nullopt;
    const Tensor image = is_exact            ? in_one_sum(*x, plan.bytes)
                         : x && !is_by_line_ ? in_blocks(*x)
                                             : with_floats(plan.formats.has_value());
    return layer_.finish(b_, has_zero_ ? less_zero_points(image) : image);
  }

 private:
  /// The quantised activations, if they are 8-bit with at most one scale for each row, and their
  /// zero point fits the same type.
  std::optional<Affine> activations() const {
    std::optional<Affine> x = Affine::of(b_, layer_.data);
    if (!x || !x->is_by_line()) return std::nullopt;
    const Interval zeros = bounds_of(b_, weights_, x->zero);
    const DType type = x->integers.dtype();
    const bool fits = lowest_integer(type) <= zeros.lo && zeros.hi <= highest_integer(type);
    const bool is_padded_alike =
        x->zero.element().kind() == Kind::Const || !layer_.im2col.has_padding();
    const bool is_of_one_tensor = !depends_on(x->zero.element(), coordinates(x->zero.shape())[0]);
    return fits && (is_padded_alike || is_of_one_tensor) ? x : std::nullopt;
  }

  const NumberFormat* unpacked_as(std::string_view type) const {
    return &number_format(cat("i", bits_, "_as_", type));
  }

  /// The integers are stored with their channels last, so that a step reads one word.
  Tensor stored_rows(const Tensor& image, const Expr& fill) {
    const Tensor wide = layer_.widened_data(image, right_.format->elements_in_round());
    return layer_.im2col.rows_of_padded(b_.emit(Copy(), {layer_.im2col.padded(wide, fill)}));
  }

  /// The first of every `length` elements along the last axis.
  static Tensor sampled(const Tensor& x, int64_t length) {
    return slice(x, x.rank() - 1, 0, x.size(-1) / length, length);
  }

  /// The weight's parts, in the encoding `right_`. Per-filter scales are left for the caller to
  /// apply, as `scaled_by_filter` does.
  Tensors columns() const {
    const NumberFormat& format = *right_.format;
    const Tensor integers = padded_to_multiple(w_.integers, right_.unit());
    Tensors parts = format.encode(integers, integers.rank() - 1);
    if (right_.block != 0) {
      const Tensor scales = is_by_line_ ? full(integers.shape(), cast(DType::F32, 1)) : w_.scale;
      parts.push_back(sampled(scales, right_.block));
    }
    return mapped(parts, [&](const Tensor& x) { return layer_.columns(x); });
  }

  Tensor scaled_by_filter(const Tensor& image) {
    if (!is_by_line_) return image;
    const Value y = b_.emit(image), scales = for_each_filter(w_.scale);
    return compute(y.shape(), [&](const Index& i) { return y(i) * scales({i.back()}); });
  }

  Value for_each_filter(const Tensor& x) {
    return b_.emit(compute({x.size(0)}, [&](const Index& i) { return of_line(x, i[0]); }));
  }

  Tensor in_one_sum(const Affine& x, const FormatPair& bytes) {
    // A SmallPairs instruction adds two products in a saturating int16. That is safe if either
    // operand has only seven bits.
    const Interval range = bounds_of(b_, weights_, x.integers),
                   zeros = bounds_of(b_, weights_, x.zero);
    const int64_t least = std::min(range.lo, zeros.lo), most = std::max(range.hi, zeros.hi);
    const bool saturates =
        bytes.weights->form == DotForm::SmallPairs && 2 * (most - least) * largest_ > INT16_MAX;
    const bool is_wide = bits_ == 4 || saturates;
    const Encoding left{is_wide ? &number_format("i16x2") : bytes.activations};
    right_ = {is_wide ? unpacked_as("i16x2") : bytes.weights};
    const DType type = left.format->element.value_or(DType::I16);
    const int64_t shift = is_wide ? 0 : least - lowest_integer(type);
    const Tensor zero = shifted(x.zero, shift, DType::I32);
    const Tensor rows = stored_rows(shifted(x.integers, shift, type), cast(type, of_line(zero, 0)));
    const Value sums = b_.emit(layer_.multiply(b_, left, {rows}, right_, columns()));
    const Value totals = for_each_filter(
        reduce(Combiner::Sum, cast(DType::I32, w_.integers), sequence(1, w_.integers.rank())));
    const Value scales = for_each_filter(w_.scale);
    return compute(sums.shape(), [&](const Index& i) {
      const Expr sum = sums(i) - of_line(zero, i[0]) * totals({i.back()});
      if (result_ != DType::F32) return sum;
      return cast(DType::F32, sum) * (of_line(x.scale, i[0]) * scales({i.back()}));
    });
  }

  Tensor in_blocks(const Affine& x) {
    const Encoding left{.format = &number_format("i16x2"), .block = run_};
    right_ = {.format = unpacked_as("i16x2"), .block = left.block};
    const Tensor centred = compute(x.zero.shape(), [&](const Index& i) {
      return cast(DType::I16, cast(DType::I32, x.integers(i)) - x.zero(i));
    });
    const Tensor scales = layer_.rows(b_, sampled(x.scale, left.block));
    return layer_.multiply(b_, left, {stored_rows(centred, 0), scales}, right_, columns());
  }

  Tensor with_floats(bool rounds) {
    const FormatPair formats{&number_format(rounds ? "i16x2" : "full"),
                             unpacked_as(rounds ? "i16x2" : "f32")};
    const int64_t usual = rounds ? formats.block_for(layer_.channels()) : 0;
    const int64_t block = is_by_line_ ? usual : run_;
    const Encoding left{.format = formats.activations, .block = block};
    right_ = {.format = formats.weights, .block = block};
    const Tensors rows = encode_activations(b_, layer_, left, Rotation::None, right_.unit());
    return scaled_by_filter(layer_.multiply(b_, left, rows, right_, columns()));
  }

  /// Subtracts the weights' zero points. Their contribution is a smaller matrix product: each
  /// block's sum of activations, times its zero point and scale.
  Tensor less_zero_points(const Tensor& image) {
    const Value sums = b_.emit(over_runs(Combiner::Sum, widen(layer_.data), run_));
    const Tensor offsets = compute(w_.zero.shape(), [&](const Index& i) {
      return cast(result_, w_.zero(i)) * cast(result_, w_.scale(i));
    });
    const Value excess = b_.emit(layer_.multiply(b_, {}, {layer_.rows(b_, sums)}, {},
                                                 {layer_.columns(sampled(offsets, run_))}));
    const Value y = b_.emit(image);
    return compute(y.shape(), [&](const Index& i) { return y(i) - excess(i); });
  }

  Builder& b_;
  const Weights& weights_;
  Layer layer_;
  Affine w_;
  DType result_;
  int64_t bits_;
  int64_t largest_;  ///< A bound on the stored integers' magnitude.
  bool has_zero_, is_by_line_;
  int64_t run_;  ///< How many elements along K share a scale.
  Encoding right_;
};

}  // namespace

int64_t QuantisePlan::winograd_side(const Layer& layer, const Tensor& weight,
                                    const FormatPair& rounded) const {
  constexpr double kCostOfFilter = 6;
  if (!processor) return 0;
  return flambeau::winograd_side(layer.im2col.conv(), weight, layer.im2col.pixels(),
                                 {kCostOfFilter, cost_of_product(rounded, *processor)});
}

Module lower_quantised(Module module, const QuantisePlan& plan) {
  const Weights weights(module);
  const ValueSet discretised = discretised_values(module.main);
  ValueSet multiplied;
  for (const Node& node : module.main.nodes) {
    if (node.is<Matmul>()) multiplied.insert(node.inputs[Matmul::kRight]);
  }
  const auto is_unmultiplied = [](const Constant& constant) { return !constant.is_multiplied; };
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    const std::optional<Value> operand = rounded_operand(node);
    const Node* weight = operand ? dequantise_behind(b, *operand) : nullptr;
    if (weight == nullptr) return std::nullopt;
    if (node.is<Map>()) {
      const Tensor table =
          table_of(b, *weight,
                   multiplied.contains(*operand) ||
                       (weights.has(*operand) && !weights.all_sources(*operand, is_unmultiplied)));
      return Values{b.emit(define(node.op, mapped(node.inputs, [&](const Value& x) {
                                    return x == *operand ? table : Tensor(x);
                                  })))};
    }
    const Dequantise& op = *weight->as<Dequantise>();
    if (!Layer::unsuited(node).empty() || op.axis != Layer::depth_axis(node) || op.is_reordered ||
        op.depth % std::max<int64_t>(op.encoding.super_block, 1) != 0) {
      return std::nullopt;
    }
    const Layer layer = Layer::of(node);
    if (op.is_the_programs) {
      const std::optional<Value> lowered =
          IntegerLayer(b, weights, layer, *weight, node.output().dtype()).lower(plan);
      return lowered ? std::optional(Values{*lowered}) : std::nullopt;
    }
    const FormatPair formats{activations_for(op.encoding), op.encoding.format};
    const int64_t side = discretised.contains(node.output()) || op.rotation != Rotation::None
                             ? 0
                             : plan.winograd_side(layer, *operand, formats);
    return Values{side != 0 ? by_winograd(b, side, layer, *weight)
                            : multiply_rounded(b, layer, *weight)};
  });
  // Whatever still reads a Dequantise reads its formula.
  module.main = rewrite(module.main, [](Builder& b, const Node& node) {
    return node.is<Dequantise>() ? std::optional(Values{b.emit(formula_of(node))}) : std::nullopt;
  });
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
