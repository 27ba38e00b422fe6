#include "passes/lower/convolutions.h"

#include "expr/traverse.h"
#include "loops/views.h"
#include "passes/lower/contractions.h"
#include "passes/lower/im2col.h"
#include "passes/lower/winograd.h"

namespace flambeau {
namespace {

/// A convolution seen with its channels last.
class ChannelsLastConv {
 public:
  ChannelsLastConv(Builder& b, const Conv& conv, const Value& data, const Value& weight)
      : b_(b),
        conv_(conv),
        im2col_(conv, data.shape(), weight.shape()),
        weight_(weight),
        last_(data.rank() - 1),
        data_(move_axis(data, 1, last_)) {}

  /// [batch, space..., filters]
  Tensor result(ConvolutionPlan plan) {
    constexpr int64_t kWidestUnrolledWindow = 16;
    // A small group would leave most of a panel empty.
    const bool is_small =
        filters_.is(1) || (conv_.groups > 1 && !plan.for_gpu && contains(Shape{2, 4, 8}, filters_));
    if (is_small && weight_.size(1) == filters_ && window_.size() <= 2 &&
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
      const WinogradWindows windows{side, conv_.padding};
      return plan.prefers_size
                 ? emit_compact_winograd(b_, windows, data_, weight_, {}, {filters_by_tap(weight_)})
                 : emit_winograd(b_, windows, data_, weight_);
    }
    return proved(filters_ < kFewestColumns) ? by_reduction() : by_im2col(plan);
  }

 private:
  Shape taps() const { return joined(window_, {weight_.size(1)}); }
  Shape shape() const { return joined(pixels_, {weight_.size(0)}); }

  Tensor by_im2col(const ConvolutionPlan& plan) {
    const Contraction op{filters_, {plan.format}, {plan.format}};
    const Tensor rows = im2col_.rows(b_, data_);
    const Tensor columns = im2col_.columns(move_axis(weight_, 1, last_));
    return im2col_.image(b_, emit_contraction(b_, op, {rows}, {columns}, !plan.for_gpu));
  }

  /// [window..., channels of a group, filters]
  Value weights_by_tap() {
    return b_.emit(Copy(), {move_axis(move_axis(weight_, 1, last_), 0, last_)});
  }

  /// For groups of too few filters to fill a panel. Its vectors run along the filters.
  Tensor by_reduction() {
    const Tensor padded =
        im2col_.has_padding() ? b_.emit(Copy(), {im2col_.padded(data_, 0)}) : data_;
    const Value weights = weights_by_tap();
    return compute(shape(), [&](const Index& i) {
      return reduce_over(Combiner::Sum, taps(), [&](const Index& tap) {
        return widen(im2col_.under_tap(padded, part(i, 0, last_), i.back() / filters_, tap)) *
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
    const Shape taps{flat ? 1 : window_[0], window_.back(), filters_, weight_.size(0)};
    const Tensor weights = reshape(weights_by_tap(), filters_.is(1) ? without(taps, 2) : taps);
    return reshape(b_.emit(op, {flat ? unsqueeze(data_, 1) : data_, weights}), shape());
  }

  Builder& b_;
  const Conv& conv_;
  Im2col im2col_;
  const Shape &window_ = im2col_.window(), &pixels_ = im2col_.pixels();
  const Expr& filters_ = im2col_.filters();
  Tensor weight_;
  int64_t last_;
  Tensor data_;
};

}  // namespace

Value lower_convolution(Builder& b, const Conv& conv, const Values& in,
                        const ConvolutionPlan& plan) {
  const Tensor image = ChannelsLastConv(b, conv, in[Conv::kData], in[Conv::kWeight]).result(plan);
  return with_channels_second(b, image, part(in, Conv::kBias));
}

}  // namespace flambeau
