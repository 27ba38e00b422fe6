#include "passes/quantise/rounding.h"

#include "expr/traverse.h"
#include "loops/views.h"

namespace flambeau {
namespace {

/// Repeats each element of a matrix `length` times along the last axis.
Tensor repeated(const Tensor& x, int64_t length) {
  return compute({x.size(0), x.size(1) * length},
                 [&](const Index& i) { return x({i[0], i[1] / length}); });
}

/// For formats with sub-scales. A group's scale is its sub-scale times its block's scale.
class GroupRounder {
 public:
  GroupRounder(Builder& b, const Encoding& encoding, Tensor lines)
      : b_(b),
        block_(encoding.block),
        group_(encoding.group()),
        levels_(static_cast<double>(int64_t{1} << (encoding.format->bits() - 1))),
        x_(std::move(lines)) {}

  Tensors parts() {
    // The signed range has one more integer below zero than above. So the sign of a group's scale
    // is chosen to map the group's largest magnitude to the negative end.
    const Tensor high = over_runs(Combiner::Max, x_, group_);
    const Tensor low = over_runs(Combiner::Min, x_, group_);
    const Value extremes = b_.emit(compute(
        high.shape(), [&](const Index& i) { return select(high(i) > -low(i), high(i), low(i)); }));
    const Value wanted = b_.emit(best_scales(extremes));
    const Value scales = b_.emit(block_scales(extremes, wanted));
    const Tensor units = repeated(widen(scales), block_ / group_);
    const Value sub_scales = b_.emit(best_sub_scales(wanted, units));
    const Tensor steps = repeated(
        compute(wanted.shape(),
                [&](const Index& i) { return cast(DType::F32, sub_scales(i)) * units(i); }),
        group_);
    const Value integers = b_.emit(compute(x_.shape(), [&](const Index& i) {
      return cast(DType::I8, nearest(ratio(x_(i), steps(i))));
    }));
    return {integers, scales, sub_scales};
  }

 private:
  static constexpr double kLargestSubScale = 127;

  static Expr ratio(const Expr& a, const Expr& b) { return select(eq(b, 0), 0, a / b); }
  Expr nearest(const Expr& x) const { return clamp(round(x), -levels_, levels_ - 1); }

  /// Of several candidate step sizes for the group at `i`, the one with the least squared error.
  Expr best_of(const Index& i, const Exprs& steps, const Expr& unit) const {
    const auto error_of = [&](const Expr& step) {
      return reduce_over(Combiner::Sum, {group_}, [&](const Index& k) {
        const Expr x = ratio(x_({i[0], i[1] * group_ + k[0]}), unit);
        const Expr miss = nearest(ratio(x, step)) * step - x;
        return miss * miss;
      });
    };
    Expr best = steps[0], least = error_of(best);
    for (const Expr& step : part(steps, 1)) {
      const Expr error = error_of(step);
      best = select(error < least, step, best);
      least = min(least, error);
    }
    return best;
  }

  bool has_few_levels() const { return levels_ <= 8; }

  /// With few levels (int4), it pays to try several levels for the element of largest magnitude.
  Tensor best_scales(const Tensor& extremes) const {
    const auto trials = has_few_levels() ? std::vector<double>{0, -1, -0.75, -0.5, -0.25, 0.25, 0.5}
                                         : std::vector<double>{0};
    const Exprs steps =
        mapped(trials, [&](double trial) { return cast(DType::F32, -1 / (levels_ + trial)); });
    return compute(extremes.shape(),
                   [&](const Index& i) { return extremes(i) * best_of(i, steps, extremes(i)); });
  }

  /// With many levels (int8), slightly larger sub-scales are tried too. Each rounds the elements
  /// differently, and may give less error.
  Tensor best_sub_scales(const Tensor& wanted, const Tensor& units) const {
    return compute(wanted.shape(), [&](const Index& i) {
      const Exprs trials = mapped(sequence(0, has_few_levels() ? 1 : 4), [&](int64_t more) {
        const Expr size = min(ceil(ratio(abs(wanted(i)), units(i))) + more, kLargestSubScale);
        return select(wanted(i) < 0, -size, size);
      });
      return cast(DType::I8, best_of(i, trials, units(i)));
    });
  }

  /// An integer times its sub-scale is an int16. Each block's scale is large enough to keep the
  /// norm of those int16s within kLargestNorm.
  Tensor block_scales(const Tensor& extremes, const Tensor& wanted) {
    const auto largest = [&](const Tensor& of_groups) {
      const Tensor sizes = transform(of_groups, [](const Expr& e) { return abs(e); });
      return over_runs(Combiner::Max, sizes, block_ / group_);
    };
    const Value peaks = b_.emit(largest(extremes));
    const Tensor units = repeated(peaks, block_), most = largest(wanted);
    const Tensor squares = over_runs(
        Combiner::Sum,
        compute(x_.shape(),
                [&](const Index& i) { return ratio(x_(i), units(i)) * ratio(x_(i), units(i)); }),
        block_);
    const double room = kLargestNorm - std::sqrt(block_) * kLargestSubScale / 2;
    return compute(peaks.shape(), [&](const Index& i) {
      const Expr by_norm = peaks(i) * (sqrt(squares(i)) / room);
      return usable_scale(max(most(i) / kLargestSubScale, by_norm), DType::BF16);
    });
  }

  Builder& b_;
  int64_t block_, group_;
  double levels_;  ///< The number of levels below zero.
  Tensor x_;
};

Tensors round_lines(Builder& b, const Dequantise& op, const Tensor& lines) {
  const Encoding& encoding = op.encoding;
  if (encoding.has_groups) {
    return GroupRounder(b, encoding, padded_to_multiple(widen(lines), encoding.block)).parts();
  }
  const Values made = b.emit_all(
      Quantise{encoding.format, op.depth, encoding.block, op.rotation, /*bfloat16_scales=*/true},
      {lines});
  // The rotations of the two operands divide their product, so the scale undoes that.
  const int64_t mixed = mixed_count(op.rotation, encoding.block);
  Tensors parts{made[0], b.emit(transform(made[1], [&](const Expr& scale) {
                  return cast(DType::BF16, widen(scale) * mixed);
                }))};
  if (encoding.has_sums) parts.push_back(b.emit(sums_of_blocks(encoding, made[0])));
  return parts;
}

}  // namespace

Dequantise dequantise_for(const FormatPair& formats, const Value& weight, int64_t axis) {
  const int64_t depth = constant(weight.size(axis));
  const Encoding encoding{
      .format = formats.weights,
      .block = formats.block_for(depth),
      .has_sums = formats.activations->element == DType::U8,
      .has_groups = formats.weights->codes != nullptr && formats.rotation == Rotation::None};
  return {encoding, axis, depth, weight.dtype(), formats.rotation};
}

Tensors round_weights(Builder& b, const Dequantise& op, const Tensor& weight) {
  const Shape outer = without(weight.shape(), op.axis);
  const Tensor lines =
      reshape(move_axis(weight, op.axis, weight.rank() - 1), {element_count(outer), op.depth});
  return mapped(round_lines(b, op, lines),
                [&](const Tensor& x) { return reshape(x, joined(outer, {x.size(1)})); });
}

Tensor sums_of_blocks(const Encoding& encoding, const Tensor& integers) {
  const Codes* codes = encoding.format->codes;
  const Tensor levels = transform(cast(DType::I32, integers), [&](const Expr& code) {
    return codes == nullptr ? code : codes->level(code);
  });
  return cast(DType::I16, over_runs(Combiner::Sum, levels, encoding.block));
}

}  // namespace flambeau
