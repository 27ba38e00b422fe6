// Lowers the layers of a program that is quantised already. Their weights stay integers, and keep
// the program's own scales. What they are multiplied by depends on the activations:
//   bytes, and a scale for each filter   the bytes, in one exact int32 sum
//   bytes, and scales along K            the bytes less their zero point, in blocks
//   floats, with `quantize`              int16s, in blocks
//   floats                               the floats, so that nothing is rounded
#include "expr/traverse.h"
#include "loops/views.h"
#include "passes/passes.h"
#include "passes/quantise/affine.h"
#include "passes/quantise/layer.h"
#include "passes/quantise/rounding.h"

namespace flambeau {
namespace {

/// With more products of bytes, a sum might not fit an int32.
constexpr int64_t kDeepestExactSum = INT32_MAX / (255 * 128);

/// `x` less `amount`, as `type`.
Tensor shifted(const Tensor& x, int64_t amount, DType type) {
  return transform(x, [&](const Expr& e) { return cast(type, cast(DType::I32, e) - amount); });
}

/// For a tensor that depends on its first axis alone.
Expr of_line(const Tensor& x, const Expr& line) { return x(with(Index(x.rank()), 0, line)); }

class IntegerLayer {
 public:
  IntegerLayer(Builder& b, const Weights& weights, Layer layer, Affine weight, DType result)
      : b_(b), weights_(weights), layer_(std::move(layer)), w_(std::move(weight)), result_(result) {
    const Interval range = bounds_of(b, weights, w_.integers);
    bits_ = range.hi - range.lo < 16 ? 4 : 8;
    // They are stored signed, so the integers and their zero point may both have to move.
    const int64_t lowest = -(int64_t{1} << (bits_ - 1));
    const int64_t shift = lowest <= range.lo && range.hi < -lowest ? 0 : range.lo - lowest;
    const Interval zeros = bounds_of(b, weights, w_.zero);
    largest_ = std::max(shift - range.lo, range.hi - shift);
    has_zero_ = zeros.lo != shift || zeros.hi != shift;
    w_.integers = shifted(w_.integers, shift, DType::I8);
    w_.zero = shifted(w_.zero, shift, DType::I32);
  }

  /// Nothing for a product of integers that are not bytes on both sides.
  std::optional<Value> lower(const IntegerPlan& plan) {
    const std::optional<Affine> x = activations();
    const bool is_exact = x && w_.is_by_line() &&
                          proved(element_count(part(w_.integers.shape(), 1)) <= kDeepestExactSum);
    if (!is_exact && result_ != DType::F32) return std::nullopt;
    const Tensor image = is_exact                ? in_one_sum(*x, plan.bytes)
                         : x && !w_.is_by_line() ? in_blocks(*x)
                                                 : with_floats(plan.rounds_activations);
    return layer_.finish(b_, has_zero_ ? less_zero_points(image) : image);
  }

  const Encoding& encoding() const { return right_; }

 private:
  /// If they are bytes with one scale for each row, and a zero point that is a byte too.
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
    const Tensor wide = layer_.widened_data(image, right_.format->elements_in_word());
    return layer_.im2col.rows_of_padded(b_.emit(Copy(), {layer_.im2col.padded(wide, fill)}));
  }

  /// One entry for each run of `length` along the last axis.
  static Tensor sampled(const Tensor& x, int64_t length) {
    return slice(x, x.rank() - 1, 0, x.size(-1) / length, length);
  }

  /// The weight's parts, in `right_`. Scales by line are left for `scaled_by_filter`.
  Tensors columns() const {
    const NumberFormat& format = *right_.format;
    const Tensor integers =
        padded_to_multiple(w_.integers, std::max(right_.block, format.elements_in_word()));
    const auto ones = [&](DType type, int64_t length) {
      return sampled(full(integers.shape(), cast(type, 1)), length);
    };
    Tensors parts{format.encode(integers, integers.rank() - 1)};
    if (right_.block != 0) {
      parts.push_back(w_.is_by_line() ? ones(DType::F32, right_.block)
                                      : sampled(w_.scale, right_.block));
    }
    if (right_.has_multipliers()) parts.push_back(ones(DType::I8, right_.group()));
    return mapped(parts, [&](const Tensor& x) { return layer_.im2col.columns(x); });
  }

  Tensor scaled_by_filter(const Tensor& image) {
    if (!w_.is_by_line()) return image;
    const Value y = b_.emit(image), scales = for_each_filter(w_.scale);
    return compute(y.shape(), [&](const Index& i) { return y(i) * scales({i.back()}); });
  }

  Value for_each_filter(const Tensor& x) {
    return b_.emit(compute({x.size(0)}, [&](const Index& i) { return of_line(x, i[0]); }));
  }

  Tensor in_one_sum(const Affine& x, const FormatPair& bytes) {
    // Seven bits on either side keep the sum of two products within an int16.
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
    const Encoding left{.format = &number_format("i16x2"), .block = w_.run()};
    right_ = {.format = unpacked_as("i16x2"), .block = left.block};
    const Tensor centred = compute(x.zero.shape(), [&](const Index& i) {
      return cast(DType::I16, cast(DType::I32, x.integers(i)) - x.zero(i));
    });
    const Tensor scales = layer_.im2col.rows(b_, sampled(x.scale, left.block));
    return layer_.multiply(b_, left, {stored_rows(centred, 0), scales}, right_, columns());
  }

  Tensor with_floats(bool rounds) {
    const int64_t usual = rounds ? block_for(layer_.channels()) : 0;
    const int64_t block = w_.is_by_line() ? usual : w_.run();
    const Encoding left{.format = &number_format(rounds ? "i16x2" : "full"), .block = block};
    right_ = {.format = unpacked_as(rounds ? "i16x2" : "f32"), .block = block};
    Tensors rows =
        rounds ? quantise_activations(b_, left, layer_.data, layer_.channels())
               : Tensors{layer_.widened_data(layer_.data, right_.format->elements_in_word())};
    for (Tensor& x : rows) x = layer_.im2col.rows(b_, x);
    if (!rounds && block != 0) {
      rows.push_back(sampled(full(rows[0].shape(), cast(DType::F32, 1)), block));
    }
    return scaled_by_filter(layer_.multiply(b_, left, rows, right_, columns()));
  }

  /// The weights' zero points count once for each activation, which is a small product of its own.
  Tensor less_zero_points(const Tensor& image) {
    const int64_t run = w_.run(), last = layer_.data.rank() - 1;
    const Tensor data = widen(layer_.data);
    const Value sums = b_.emit(compute(sampled(data, run).shape(), [&](const Index& i) {
      return reduce_over(Combiner::Sum, {run},
                         [&](const Index& k) { return data(with(i, last, i[last] * run + k[0])); });
    }));
    const Tensor offsets = compute(w_.zero.shape(), [&](const Index& i) {
      return cast(result_, w_.zero(i)) * cast(result_, w_.scale(i));
    });
    const Value excess = b_.emit(layer_.multiply(b_, {}, {layer_.im2col.rows(b_, sums)}, {},
                                                 {layer_.im2col.columns(sampled(offsets, run))}));
    const Value y = b_.emit(image);
    return compute(y.shape(), [&](const Index& i) { return y(i) - excess(i); });
  }

  Builder& b_;
  const Weights& weights_;
  Layer layer_;
  Affine w_;
  DType result_;
  int64_t bits_;
  int64_t largest_;  ///< The magnitude of the stored integers.
  bool has_zero_;
  Encoding right_;
};

}  // namespace

Module lower_integer_layers(Module module, const IntegerPlan& plan) {
  Weights weights(module);
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    const std::optional<Value> weight = Layer::weight_of(node);
    if (!weight || !weights.has(*weight) || !Affine::of(b, *weight)) return std::nullopt;
    const DType result = node.output().dtype();
    if (result != DType::F32 && result != DType::I32) return std::nullopt;
    const auto leave = [&](const std::string& reason) {
      weights.note(*weight, std::string(long_name(weight->dtype())), reason);
      return std::nullopt;
    };
    if (plan.keep.has(node)) return leave("`keep` names it");
    if (const std::string reason = Layer::unsuited(node); !reason.empty()) return leave(reason);
    const Layer layer = Layer::of(node);
    const std::optional<Affine> affine = Affine::of(b, layer.weight);
    if (!affine || affine->run() == 0) return leave("its scales are not for runs of 16 elements");
    IntegerLayer lowering(b, weights, layer, *affine, result);
    const std::optional<Value> lowered = lowering.lower(plan);
    if (!lowered) return std::nullopt;
    weights.note(*weight, cat("int", lowering.encoding().format->bits(), ", with its own scales"));
    return Values{*lowered};
  });
  module.weight_notes = weights.notes();
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
