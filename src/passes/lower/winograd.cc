// A direct sum's rounding error is relative to the values in one pixel's 3x3 receptive field.
// Winograd's error is relative to the tile's whole input window. The two errors are similar only if
// the tile's receptive fields are similar in magnitude. Each call measures that, and computes the
// other tiles by direct sums.
#include "passes/lower/winograd.h"

#include <cmath>

#include "expr/traverse.h"
#include "loops/views.h"

namespace flambeau {
namespace {

/// The largest ratio allowed between the magnitudes of one tile's receptive fields. In trained
/// networks the ratio stays under 8.
constexpr double kWidestRatio = 16;
/// Beyond these, a transform might overflow where the direct sum does not.
constexpr double kLargestPixel = 0x1p64, kLargestWeight = 0x1p32;
/// A filter or a channel with less than this share of the largest weight is dead. Training leaves
/// some like that.
constexpr double kDead = 0x1p-20;
/// A filter ignores a tap or a channel that it gives less than this share of the usual weight.
constexpr double kIgnored = 0x1p-12;

/// The influence of each input channel on the filters, from kDead to 1. If a filter ignores part of
/// its receptive field, as a masked or selecting filter does, the field's magnitude says nothing
/// about its error. Every influence is then NaN, which makes every tile direct.
Value channel_influence(Builder& b, const Tensor& weight) {
  const Tensor sizes = transform(weight, [](const Expr& w) { return abs(w); });
  const Value kernels = b.emit(reduce(Combiner::Max, sizes, {2, 3}));
  const Value filters = b.emit(reduce(Combiner::Max, kernels, {1}));
  const Tensor shares = compute(kernels.shape(), [&](const Index& i) {
    return select(filters(i) > 0, kernels(i) / filters(i), 0);
  });
  const Value channels = b.emit(reduce(Combiner::Max, shares, {0}));
  const Expr heaviest = reduce(Combiner::Max, filters, {0}).element();
  const Tensor taps = reduce(Combiner::Max, sizes, {1});
  const Tensor uses_taps =
      compute(taps.shape(), [&](const Index& i) { return taps(i) >= filters(i) * kIgnored; });
  const Tensor uses_channels = compute(shares.shape(), [&](const Index& i) {
    return channels(i) < kDead || shares(i) >= channels(i) * kIgnored;
  });
  const Tensor uses_all(filters.shape(), reduce(Combiner::Min, uses_taps, {2, 3}).element() &&
                                             reduce(Combiner::Min, uses_channels, {1}).element());
  const Tensor suits = compute(filters.shape(), [&](const Index& i) {
    return heaviest < kLargestWeight && (filters(i) <= heaviest * kDead || uses_all(i));
  });
  const Value all_suit = b.emit(reduce(Combiner::Min, suits, {0}));
  return b.emit(compute({weight.size(1)}, [&](const Index& c) {
    return select(all_suit.element(), max(channels({0, c[0], 0, 0}), kDead), NAN);
  }));
}

/// For each Winograd tile, whether it must be computed by direct sums. Magnitudes are compared as
/// integers, which is faster, and puts infinity and NaN above every number.
Value direct_tiles(Builder& b, const WinogradWindows& op, const Tensor& data,
                   const Tensor& influence, DType given) {
  // The last four bits that `given` has, in a float32.
  const int64_t low_bits = 0xF << (given == DType::F16 ? 13 : given == DType::BF16 ? 16 : 0);
  const Expr& channels = data.size(3);
  const Value magnitudes = b.emit(compute(part(data.shape(), 0, 3), [&](const Index& pixel) {
    return reduce_over(Combiner::Max, {channels}, [&](const Index& c) {
      return bitcast(DType::I32, abs(data(joined(pixel, c)) * influence(c)));
    });
  }));
  const Shape result = op.pixels(data.shape()), grid = Winograd(op.side).tiles(result);
  return b.emit(compute({element_count(grid)}, [&](const Index& i) {
    const Index tile = unflatten(i[0], grid);
    // A tap in the padding is clamped to an element of the same receptive field.
    const auto place = [&](const Index& pixel, int64_t tap) {
      const auto along = [&](int64_t axis, int64_t offset) {
        const Expr at = min(tile[axis] * op.side + pixel[axis - 1], result[axis] - 1);
        return at + offset - op.padding[axis - 1];
      };
      return Index{tile[0], along(1, tap / 3), along(2, tap % 3)};
    };
    const auto receptive_field = [&](const Index& pixel) {
      Expr largest = read_clamped(magnitudes, place(pixel, 0));
      for (const int64_t tap : sequence(1, 9)) {
        largest = max(largest, read_clamped(magnitudes, place(pixel, tap)));
      }
      return largest;
    };
    const Expr most =
        bitcast(DType::F32, reduce_over(Combiner::Max, {op.side, op.side}, receptive_field));
    const Expr least =
        bitcast(DType::F32, reduce_over(Combiner::Min, {op.side, op.side}, receptive_field));
    // Masks and counts have few significant bits, so their direct sums are exact and should stay
    // so. The low bits of one pixel's channels are enough to tell.
    const Expr has_digits = reduce_over(Combiner::Max, {channels}, [&](const Index& c) {
      return bitcast(DType::I32, read_clamped(data, joined(place({1, 1}, 4), c))) & low_bits;
    });
    return !(most <= least * kWidestRatio && most < kLargestPixel && has_digits > 0);
  }));
}

struct Windows {
  Tensor points, direct;
  Shape result;
};

Windows emit_windows(Builder& b, const WinogradWindows& op, const Tensor& data,
                     const Tensor& weight) {
  const Value image = b.emit(widen(data));
  const Value direct = direct_tiles(b, op, image, channel_influence(b, weight), data.dtype());
  return {transpose(b.emit(op, {image, direct}), 0, 1), direct,
          joined(op.pixels(data.shape()), {weight.size(0)})};
}

bool discretises(const Node& node) {
  const auto rounds = [](const Expr& e) {
    return contains(std::array{Kind::Floor, Kind::Ceil, Kind::Trunc, Kind::Round}, e.kind()) &&
           !nodes_of(e, Kind::Load).empty();
  };
  const auto* map = node.as<Map>();
  return node.is<Item>() || (map != nullptr && std::ranges::any_of(nodes_of(map->body), rounds)) ||
         std::ranges::any_of(node.outputs, [](const Value& y) { return !is_float(y.dtype()); });
}

void collect_discretised(const Function& function, ValueSet& found) {
  for (const Node& node : std::views::reverse(function.nodes)) {
    if (node.is<Conv>() || node.is<Matmul>() || node.is<Attention>()) continue;
    const bool passes_on =
        std::ranges::any_of(node.outputs, [&](const Value& y) { return found.contains(y); });
    if (passes_on || discretises(node)) found.insert(node.inputs.begin(), node.inputs.end());
    for (const Function& region : node.regions) {
      if (passes_on) found.insert(region.results.begin(), region.results.end());
      collect_discretised(region, found);
    }
  }
}

}  // namespace

int64_t winograd_side(const Conv& conv, const Tensor& weight, const Shape& pixels,
                      const WinogradCosts& costs) {
  constexpr double kTransformCost = 24;  // For an element of the data or of the result.
  if (part(weight.shape(), 2) != Shape{3, 3} || conv.groups != 1 || conv.strides != Ints{1, 1} ||
      conv.dilations != Ints{1, 1} || weight.dtype() != DType::F32) {
    return 0;
  }
  // Some receptive fields would hold only padding.
  if (std::ranges::max(conv.padding) > 2) return 0;
  const auto likely = [](const Expr& count) { return static_cast<double>(guess(count)); };
  const double channels = likely(weight.size(1));
  const double filters = likely(ceil_div(weight.size(0), kPanelWidth)) * kPanelWidth;
  const auto cost = [&](int64_t side) {
    if (side == 0) {
      return 9 * (likely(pixels[1] * pixels[2]) + costs.filter) * channels * filters * costs.direct;
    }
    const double tiles = likely(element_count(part(Winograd(side).tiles(pixels), 1)));
    const double transforms = (std::max<double>(channels, kPanelWidth) + filters) * kTransformCost;
    return likely((side + 2) * (side + 2)) *
           ((tiles + costs.filter) * channels * filters + tiles * transforms);
  };
  return std::ranges::min(Ints{0, 2, 4}, {}, cost);
}

Tensor filters_by_tap(const Tensor& weight) {
  return move_axis(reshape(weight, {weight.size(0), weight.size(1), 9}), 2, 0);
}

Value emit_winograd(Builder& b, const WinogradWindows& op, const Tensor& data,
                    const Tensor& weight) {
  const auto [windows, direct, result] = emit_windows(b, op, data, weight);
  return b.emit(WinogradProduct{op.side, result},
                {windows, b.emit(Pack{true}, {Winograd(op.side).from_filters(weight)}), direct,
                 b.emit(Pack{true}, {filters_by_tap(weight)})});
}

Value emit_compact_winograd(Builder& b, const WinogradWindows& op, const Tensor& data,
                            const Tensor& weight, Encoding encoding, const Tensors& taps) {
  const auto [windows, direct, result] = emit_windows(b, op, data, weight);
  encoding.packing = Packing::Panels;
  const auto packed = [&](const Tensor& x) -> Tensor { return b.emit(Pack{true}, {x}); };
  return b.emit(CompactWinogradProduct{op.side, result, encoding},
                joined({windows, direct}, mapped(taps, packed)));
}

ValueSet discretised_values(const Function& function) {
  ValueSet found;
  collect_discretised(function, found);
  return found;
}

}  // namespace flambeau
