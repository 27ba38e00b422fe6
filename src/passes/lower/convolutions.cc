#include "passes/lower/convolutions.h"

#include "expr/traverse.h"
#include "loops/views.h"
#include "passes/lower/contractions.h"
#include "passes/lower/winograd.h"

namespace flambeau {
namespace {

/// A convolution seen with its channels last.
class ChannelsLastConv {
 public:
  ChannelsLastConv(Builder& b, const Conv& conv, const Value& data, const Value& weight)
      : b_(b),
        conv_(conv),
        weight_(weight),
        last_(data.rank() - 1),
        window_(part(weight.shape(), 2)),
        pixels_(without(conv.result_shape(data.shape(), weight.shape()), 1)),
        filters_(weight.size(0) / conv.groups),
        data_(move_axis(data, 1, last_)) {}

  /// [batch, space..., filters]
  Tensor result(ConvolutionPlan plan) {
    constexpr int64_t kWidestUnrolledWindow = 16;
    if (filters_.is(1) && weight_.size(1).is(1) && window_.size() <= 2 &&
        window_.back().as_int().value_or(INT64_MAX) <= kWidestUnrolledWindow) {
      return depthwise();
    }
    // Interleaving would pair channels of different groups.
    if (proved(filters_ < kFewestColumns) || (conv_.groups != 1 && plan.format->interleave != 1)) {
      plan.format = &number_format("full");
    }
    data_ = plan.format->encode(data_, last_);
    weight_ = plan.format->encode(weight_, 1);
    if (const int64_t side = plan.allows_winograd ? winograd_side(conv_, weight_, pixels_) : 0) {
      return emit_winograd(b_, {side, conv_.padding}, data_, weight_);
    }
    // Padding is written out, so that the hot loop tests no bounds.
    if (conv_.padding != Ints(conv_.padding.size())) {
      const Exprs margin =
          joined(joined({0}, Exprs(conv_.padding.begin(), conv_.padding.end())), {0});
      data_ = b_.emit(Copy(), {pad(data_, margin, margin, 0)});
    }
    return proved(filters_ < kFewestColumns) ? by_reduction() : by_im2col(plan);
  }

 private:
  /// `tap` is a position in the window, and then a channel of the group.
  Expr data_at(const Index& pixel, const Expr& group, const Index& tap) const {
    const Index space = conv_.padded_position(part(pixel, 1), tap);
    return data_(joined(joined({pixel[0]}, space), {group * weight_.size(1) + tap.back()}));
  }

  Expr weight_at(const Expr& filter, const Index& tap) const {
    return weight_(joined({filter, tap.back()}, part(tap, 0, last_ - 1)));
  }

  Shape taps() const { return joined(window_, {weight_.size(1)}); }
  Shape shape() const { return joined(pixels_, {weight_.size(0)}); }

  /// Each pixel's window is a row of the left matrix. That is a view, and is never stored.
  Tensor by_im2col(const ConvolutionPlan& plan) {
    const Expr rows = element_count(pixels_), depth = element_count(taps());
    const Tensor windows = compute({conv_.groups, rows, depth}, [&](const Index& i) {
      return data_at(unflatten(i[1], pixels_), i[0], unflatten(i[2], taps()));
    });
    const Tensor weights = compute({conv_.groups, filters_, depth}, [&](const Index& i) {
      return weight_at(i[0] * filters_ + i[1], unflatten(i[2], taps()));
    });
    const Contraction op{filters_, {plan.format}, {plan.format}};
    const Value products = emit_contraction(b_, op, {windows}, {weights}, !plan.for_gpu);
    return reshape(b_.emit(transpose(products, 0, 1)), shape());
  }

  /// [window..., channels of a group, filters]
  Value weights_by_tap() {
    return b_.emit(Copy(), {compute(joined(taps(), {weight_.size(0)}), [&](const Index& i) {
                     return weight_at(i.back(), part(i, 0, last_));
                   })});
  }

  /// For groups of too few filters to fill a panel. Its vectors run along the filters.
  Tensor by_reduction() {
    const Value weights = weights_by_tap();
    return compute(shape(), [&](const Index& i) {
      return reduce_over(Combiner::Sum, taps(), [&](const Index& tap) {
        return widen(data_at(part(i, 0, last_), i.back() / filters_, tap)) *
               widen(weights(joined(tap, {i.back()})));
      });
    });
  }

  /// A sequence is an image of one row.
  Tensor depthwise() {
    const bool flat = window_.size() == 1;
    const auto two = [&](const Ints& setting, int64_t neutral) {
      return flat ? Ints{neutral, setting[0]} : setting;
    };
    const DepthwiseConv op{two(conv_.strides, 1), two(conv_.padding, 0), two(conv_.dilations, 1)};
    const Tensor weights =
        reshape(weights_by_tap(), {flat ? 1 : window_[0], window_.back(), weight_.size(0)});
    return reshape(b_.emit(op, {flat ? unsqueeze(data_, 1) : data_, weights}), shape());
  }

  Builder& b_;
  const Conv& conv_;
  Tensor weight_;
  int64_t last_;
  Shape window_, pixels_;
  Expr filters_;  ///< Of one group.
  Tensor data_;
};

}  // namespace

Value lower_convolution(Builder& b, const Conv& conv, const Values& in,
                        const ConvolutionPlan& plan) {
  const Value sums =
      b.emit(ChannelsLastConv(b, conv, in[Conv::kData], in[Conv::kWeight]).result(plan));
  const Tensor y = move_axis(sums, sums.rank() - 1, 1);
  if (in.size() == Conv::kBias) return b.emit(y);
  return b.emit(
      compute(y.shape(), [&](const Index& i) { return y(i) + widen(in[Conv::kBias]({i[1]})); }));
}

}  // namespace flambeau
