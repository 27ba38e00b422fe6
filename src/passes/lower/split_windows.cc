// Splits a convolution along one axis of its window, into a sum of convolutions without that axis:
//   result[o] = sum over the taps t of conv(data[o * stride + t * dilation - padding], weight[t])
// Each tap is computed only for the positions where it lies inside the data. That pays when many
// taps lie in the padding, as with a large dilation. It also turns a 3-D convolution into 2-D ones,
// which can use Winograd's method.
#include "expr/traverse.h"
#include "graph/builder.h"
#include "loops/views.h"
#include "passes/lower/im2col.h"
#include "passes/lower/winograd.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// With fewer channels, adding up the parts would cost more than the split saves.
constexpr int64_t kFewestChannelsToSplit = 32;
constexpr int64_t kMostTapsToSplit = 7;

Conv without_axis(const Conv& conv, int64_t axis) {
  return {without(conv.strides, axis), without(conv.padding, axis), without(conv.dilations, axis),
          conv.groups};
}

class WindowSplitter {
 public:
  WindowSplitter(const Conv& conv, Tensor data, Tensor weight)
      : conv_(conv),
        data_(std::move(data)),
        weight_(std::move(weight)),
        shape_(conv.result_shape(data_.shape(), weight_.shape())) {}

  /// The batch size plays no part, so an image gives the same bits alone and in a batch.
  std::optional<int64_t> axis_to_split() const {
    const int64_t channels = weight_.size(1).as_int().value_or(0);
    // Only a 2-D convolution of few channels is computed directly. One tap leaves nothing to add.
    if (channels < kFewestChannelsToSplit) {
      const bool is_flat = conv_.strides.size() == 3 && weight_.size(2).is(1);
      return is_flat ? std::optional<int64_t>(0) : std::nullopt;
    }
    for (const int64_t axis : sequence(0, std::ssize(conv_.strides))) {
      const int64_t taps = weight_.size(2 + axis).as_int().value_or(0);
      if (taps < 1 || taps > kMostTapsToSplit) continue;
      int64_t inside = 0;
      for (const int64_t tap : sequence(0, taps)) inside += guess(reach(axis, tap).count);
      if (5 * inside < 4 * taps * guess(shape_[2 + axis]) || leaves_winograd(axis)) return axis;
    }
    return std::nullopt;
  }

  Tensor result(Builder& b) const {
    const std::optional<int64_t> axis = axis_to_split();
    if (!axis) return b.emit(conv_, {data_, weight_});
    Expr total = cast(widened(data_.dtype()), 0);
    for (const int64_t tap : sequence(0, constant(weight_.size(2 + *axis)))) {
      if (!reach(*axis, tap).count.is(0)) total = total + of_tap(b, *axis, tap).element();
    }
    return b.emit(Tensor(shape_, total));
  }

 private:
  int64_t offset_of(int64_t axis, int64_t tap) const {
    return tap * conv_.dilations[axis] - conv_.padding[axis];
  }

  /// The positions of the result for which the tap lies inside the data.
  Range reach(int64_t axis, int64_t tap) const {
    const int64_t offset = offset_of(axis, tap), stride = conv_.strides[axis];
    const Expr first = ceil_div(std::max<int64_t>(-offset, 0), stride);
    const Expr end = min(shape_[2 + axis], ceil_div(data_.size(2 + axis) - offset, stride));
    return {first, max(end - first, 0)};
  }

  bool leaves_winograd(int64_t axis) const {
    return conv_.strides.size() == 3 &&
           winograd_side(without_axis(conv_, axis), widen(pick(weight_, 2 + axis, 0)),
                         without(without(shape_, 2 + axis), 1)) != 0;
  }

  /// What one tap adds to the result. The positions that it reaches become part of the batch.
  Tensor of_tap(Builder& b, int64_t axis, int64_t tap) const {
    const auto [first, count] = reach(axis, tap);
    const int64_t stride = conv_.strides[axis];
    const Tensor lines = move_axis(
        slice(data_, 2 + axis, first * stride + offset_of(axis, tap), count, stride), 2 + axis, 1);
    const Tensor batch = reshape(lines, joined({lines.size(0) * count}, part(lines.shape(), 2)));
    const Tensor y =
        WindowSplitter(without_axis(conv_, axis), batch, pick(weight_, 2 + axis, tap)).result(b);
    const Tensor apart = reshape(y, joined({lines.size(0), count}, part(y.shape(), 1)));
    const Tensor placed = move_axis(apart, 1, 2 + axis);
    return compute(shape_, [&, start = first](const Index& i) {
      return read_or(placed, with(i, 2 + axis, i[2 + axis] - start), 0);
    });
  }

  Conv conv_;
  Tensor data_, weight_;
  Shape shape_;
};

}  // namespace

Module split_windows(Module module) {
  module.main = rewrite(module.main, [](Builder& b, const Node& node) -> std::optional<Values> {
    const auto* conv = node.as<Conv>();
    if (conv == nullptr || !is_float(node.output().dtype())) return std::nullopt;
    const Value &data = node.inputs[Conv::kData], &weight = node.inputs[Conv::kWeight];
    if (!WindowSplitter(*conv, data, weight).axis_to_split()) return std::nullopt;
    const int64_t last = data.rank() - 1;
    const Value channels_last = b.emit(Copy(), {move_axis(data, 1, last)});
    const Tensor y = WindowSplitter(*conv, move_axis(channels_last, last, 1), weight).result(b);
    return Values{with_channels_second(b, move_axis(y, 1, last), part(node.inputs, Conv::kBias))};
  });
  return module;
}

}  // namespace flambeau
