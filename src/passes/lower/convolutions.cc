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
        given_(data),
        last_(data.rank() - 1),
        data_(move_axis(data, 1, last_)) {}

  /// [batch, space..., filters]
  Tensor result(ConvolutionPlan plan) {
    if (goes_directly(plan)) {
      // With few filters in a group, the lanes read different channels, once for each row of taps.
      if (is_far_apart(plan) && conv_.groups > 1 && proved(filters_ < DirectConv::kFewestLanes) &&
          proved(window_[0] >= 2 * conv_.strides[0])) {
        data_ = b_.emit(Copy(), {data_});
      }
      if (!is_depthwise()) store_widened();
      return directly();
    }
    if (plan.packs_weights && conv_.groups > 1 && weight_.size(1).as_int() > 1 &&
        proved(filters_ < kFewestColumns && weight_.size(1) < kPanelWidth &&
               element_count(window_) > 1)) {
      return by_channels(plan);
    }
    // Interleaving would pair channels of different groups.
    if (proved(filters_ < kFewestColumns) || (conv_.groups != 1 && plan.format->interleave != 1)) {
      plan.format = &number_format("full");
    }
    // Winograd's method works in float32. It saves about as much as three bfloat16 products do, but
    // less than one does.
    const Tensor wide = widen(weight_);
    if (const int64_t side = plan.allows_winograd && plan.is_nearly_exact()
                                 ? winograd_side(conv_, wide, pixels_)
                                 : 0) {
      const WinogradWindows windows{side, conv_.padding};
      return plan.prefers_size
                 ? emit_compact_winograd(b_, windows, data_, wide, {}, {filters_by_tap(wide)})
                 : emit_winograd(b_, windows, data_, wide);
    }
    if (plan.packs_weights && !plan.format->element) store_widened();
    return proved(filters_ < kFewestColumns) ? by_reduction() : by_im2col(plan);
  }

 private:
  bool is_depthwise() const { return weight_.size(1).is(1) && filters_.is(1); }

  /// A CPU's kernels read along the channels, which lie far apart in an input of the program. Such
  /// an input is transposed first.
  bool is_far_apart(const ConvolutionPlan& plan, int64_t fewest_channels = kPanelWidth) const {
    return plan.packs_weights && b_.producer(given_) == nullptr &&
           proved(data_.size(last_) >= fewest_channels);
  }

  /// For a kernel that reads each element many times, and one at a time.
  void store_widened() {
    if (is_half(data_.dtype())) data_ = b_.emit(widen(data_));
  }

  Shape taps() const { return joined(window_, {weight_.size(1)}); }
  Shape shape() const { return joined(pixels_, {weight_.size(0)}); }

  Tensor by_im2col(const ConvolutionPlan& plan) {
    const Contraction op{filters_, {plan.format}, {plan.format}};
    const Tensors rows = mapped(rounded_parts(*plan.format, data_, last_),
                                [&](const Tensor& image) { return rows_of(image, plan); });
    const Tensors columns = mapped(packed_parts(*plan.format, weight_, 1), [&](const Tensor& x) {
      return im2col_.columns(move_axis(x, 1, last_));
    });
    return im2col_.image(b_, emit_contraction(b_, op, rows, columns, plan.packs_weights));
  }

  /// The im2col matrix of one part of the data.
  Tensor rows_of(Tensor image, const ConvolutionPlan& plan) {
    const bool is_rounded = plan.format->element.has_value();
    if (is_rounded) image = b_.emit(image);  // Or else each element is rounded for each tap.
    // Padding transposes the image anyway, and AMX needs even a few channels together.
    if (im2col_.has_padding() || !is_far_apart(plan, is_rounded ? 0 : kPanelWidth)) {
      return im2col_.rows(b_, image);
    }
    // A window of one pixel may skip most pixels.
    if (element_count(window_).is(1)) return b_.emit(Copy(), {im2col_.rows(b_, image)});
    return im2col_.rows(b_, b_.emit(Copy(), {image}));
  }

  /// For groups with too few filters to fill a panel. The reduction is vectorised across filters.
  Tensor by_reduction() {
    const Tensor padded =
        im2col_.has_padding() ? b_.emit(Copy(), {im2col_.padded(data_, 0)}) : data_;
    const Value weights = b_.emit(Copy(), {move_axis(move_axis(weight_, 1, last_), 0, last_)});
    return compute(shape(), [&](const Index& i) {
      return reduce_over(Combiner::Sum, taps(), [&](const Index& tap) {
        return widen(im2col_.under_tap(padded, part(i, 0, last_), i.back() / filters_, tap)) *
               widen(weights(joined(tap, {i.back()})));
      });
    });
  }

  /// For small groups with very few filters: a depthwise convolution for each filter, and then a
  /// sum over each group's channels.
  Tensor by_channels(const ConvolutionPlan& plan) {
    const Expr& channels = weight_.size(1);
    Conv each = conv_;
    each.groups = constant(data_.size(last_));
    const Tensor by_group = reshape(weight_, joined({conv_.groups, filters_, channels}, window_));
    const Value weight =
        b_.emit(reshape(transpose(by_group, 1, 2), joined({each.groups * filters_, 1}, window_)));
    const Value terms = b_.emit(ChannelsLastConv(b_, each, given_, weight).result(plan));
    const Tensor by_channel = reshape(terms, joined(pixels_, {conv_.groups, channels, filters_}));
    return reshape(reduce(Combiner::Sum, by_channel, {last_ + 1}), shape());
  }

  /// Whether to convolve directly: a matrix product would leave most of each panel empty, or its K
  /// would be too short to pay for padding the data first.
  bool goes_directly(const ConvolutionPlan& plan) const {
    constexpr int64_t kWidestWindow = 16, kMostColours = 4, kLargestGroup = 32;
    // The direct method adds its terms one after another, and its error grows with their number.
    constexpr int64_t kLongestSum = 2048, kHalfPanel = DirectConv::kFewestLanes;
    const int64_t channels = weight_.size(1).as_int().value_or(0),
                  filters = filters_.as_int().value_or(0);
    if (window_.empty() || window_.size() > 2 || channels == 0 || filters == 0 ||
        !window_.back().as_int()) {
      return false;
    }
    if (is_depthwise()) return true;
    if (!plan.packs_weights || !proved(window_.back() <= kWidestWindow)) return false;
    const bool has_window = !element_count(window_).is(1);
    if (conv_.groups == 1) {
      const bool is_first_layer =
          channels <= kMostColours && filters >= kHalfPanel && im2col_.has_padding();
      const bool is_thin = filters >= kFewestColumns && filters <= kHalfPanel && has_window &&
                           proved(element_count(taps()) <= kLongestSum);
      return plan.is_nearly_exact() && (is_first_layer || is_thin);
    }
    // Small groups share a vector, and large ones take whole halves of one.
    const bool shares_vectors =
        filters <= kHalfPanel && kPanelWidth % filters == 0 && channels <= 2 * filters;
    const bool fills_vectors =
        filters % kHalfPanel == 0 && has_window && std::max(filters, channels) <= kLargestGroup;
    return shares_vectors || fills_vectors;
  }

  /// A 1-D convolution is treated as a 2-D one of height 1.
  Tensor directly() {
    const bool flat = window_.size() == 1;
    const auto two = [&](const Ints& setting, int64_t neutral) {
      return flat ? Ints{neutral, setting[0]} : setting;
    };
    const Tensor weight = cast(data_.dtype(), flat ? unsqueeze(weight_, 2) : weight_);
    const DirectConv op{weight.shape(), two(conv_.strides, 1), two(conv_.padding, 0),
                        two(conv_.dilations, 1)};
    const Tensor filters =
        reshape(transpose(weight, 1, 2), {weight.size(0), element_count(op.taps())});
    return reshape(
        b_.emit(op, {flat ? unsqueeze(data_, 1) : data_, b_.emit(Pack{true}, {filters})}), shape());
  }

  Builder& b_;
  const Conv& conv_;
  Im2col im2col_;
  const Shape &window_ = im2col_.window(), &pixels_ = im2col_.pixels();
  const Expr& filters_ = im2col_.filters();
  Tensor weight_;
  Value given_;  ///< The data, with its channels second.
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
