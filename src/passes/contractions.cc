#include "graph/builder.h"
#include "loops/views.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// With fewer columns, most of a panel would be padding, and a plain reduction is faster.
constexpr int64_t kFewestColumns = 3;

Value packed_matmul(Builder& b, const Tensor& left, const Tensor& right, bool transposed) {
  return b.emit(PackedMatmul{right.size(transposed ? -2 : -1)},
                {left, b.emit(Pack{transposed}, {right})});
}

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
        padded_(move_axis(data, 1, last_)) {
    // Padding is written out, so that the hot loop tests no bounds.
    if (conv.padding == Ints(conv.padding.size())) return;
    const Exprs margin = joined(joined({0}, Exprs(conv.padding.begin(), conv.padding.end())), {0});
    padded_ = b.emit(Copy(), {pad(padded_, margin, margin, 0)});
  }

  /// [batch, space..., filters]
  Tensor result() { return proved(filters_ < kFewestColumns) ? by_reduction() : by_matmul(); }

 private:
  /// `tap` is a position in the window, and then a channel of the group.
  Expr data_at(const Index& pixel, const Expr& group, const Index& tap) const {
    const Index space = conv_.padded_position(part(pixel, 1), tap);
    return padded_(joined(joined({pixel[0]}, space), {group * weight_.size(1) + tap.back()}));
  }

  Expr weight_at(const Expr& filter, const Index& tap) const {
    return weight_(joined({filter, tap.back()}, part(tap, 0, last_ - 1)));
  }

  Shape taps() const { return joined(window_, {weight_.size(1)}); }

  /// Each pixel is a row, and its window is a view that is never stored.
  Tensor by_matmul() {
    const Expr rows = element_count(pixels_), depth = element_count(taps());
    const Tensor windows = compute({conv_.groups, rows, depth}, [&](const Index& i) {
      return data_at(unflatten(i[1], pixels_), i[0], unflatten(i[2], taps()));
    });
    const Tensor weights = compute({conv_.groups, filters_, depth}, [&](const Index& i) {
      return weight_at(i[0] * filters_ + i[1], unflatten(i[2], taps()));
    });
    const Value by_row = b_.emit(transpose(packed_matmul(b_, windows, weights, true), 0, 1));
    return reshape(by_row, joined(pixels_, {weight_.size(0)}));
  }

  /// For depthwise convolutions, whose vectors run along the channels.
  Tensor by_reduction() {
    const Tensor by_tap = compute(joined(taps(), {weight_.size(0)}), [&](const Index& i) {
      return weight_at(i.back(), part(i, 0, last_));
    });
    const Value weights = b_.emit(Copy(), {by_tap});
    return compute(joined(pixels_, {weight_.size(0)}), [&](const Index& i) {
      return reduce_over(Combiner::Sum, taps(), [&](const Index& tap) {
        return widen(data_at(part(i, 0, last_), i.back() / filters_, tap)) *
               widen(weights(joined(tap, {i.back()})));
      });
    });
  }

  Builder& b_;
  const Conv& conv_;
  Value weight_;
  int64_t last_;
  Shape window_, pixels_;
  Expr filters_;  ///< Of one group.
  Tensor padded_;
};

Value pack_conv(Builder& b, const Conv& conv, const Values& in) {
  const Value sums = b.emit(ChannelsLastConv(b, conv, in[0], in[1]).result());
  const Tensor y = move_axis(sums, sums.rank() - 1, 1);
  if (in.size() == 2) return b.emit(y);
  return b.emit(compute(y.shape(), [&](const Index& i) { return y(i) + widen(in[2]({i[1]})); }));
}

}  // namespace

Module pack_contractions(Module module) {
  module.main = rewrite(module.main, [](Builder& b, const Node& node) -> std::optional<Values> {
    const auto is_empty = [](const Value& value) { return element_count(value.shape()).is(0); };
    if (std::ranges::any_of(node.inputs, is_empty)) return std::nullopt;
    if (const auto* conv = node.as<Conv>()) return Values{pack_conv(b, *conv, node.inputs)};
    const auto* matmul = node.as<Matmul>();
    if (matmul == nullptr || proved(node.output().size(-1) < kFewestColumns)) return std::nullopt;
    return Values{packed_matmul(b, node.inputs[0], node.inputs[1], matmul->transposed)};
  });
  return clean(std::move(module));
}

}  // namespace flambeau
