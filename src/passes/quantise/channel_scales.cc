#include "passes/quantise/channel_scales.h"

#include <cmath>

#include "loops/views.h"
#include "passes/quantise/rounding.h"

namespace flambeau {
namespace {

/// This share of the mean is added to each channel's size. A channel that calibration finds silent
/// may still be active in other inputs.
constexpr double kFloor = 0.1;
/// The floor is raised by this over the number of rows, since a few rows show little.
constexpr double kDoubt = 4;

/// Each channel's root mean square, relative to the mean of those. It is one if that mean is zero
/// or not finite.
Tensor relative_sizes(Builder& b, const Tensor& squares, const Formula& floor) {
  const Value sizes =
      b.emit(transform(cast(DType::F32, squares), [](const Expr& e) { return sqrt(e); }));
  const int64_t last = sizes.rank() - 1;
  const Value usual = b.emit(mean(sizes, {last}));
  return compute(sizes.shape(), [&](const Index& i) {
    const Expr unit = usual(with(i, last, 0));
    return select(unit > 0 && unit < INFINITY, (sizes(i) / unit + floor(i)) / (1 + floor(i)), 1);
  });
}

/// [experts..., channels]
Value channel_scales(Builder& b, const Layer& layer, const Tensor& totals) {
  const int64_t last = totals.rank() - 1, channels = layer.channels();
  const auto rows = [&](const Index& i) {
    return cast(DType::F32, totals(with(i, last, channels)));
  };
  const Tensor activations =
      relative_sizes(b, slice(totals, last, 0, channels),
                     [&](const Index& i) { return kFloor + kDoubt / max(rows(i), 1); });
  const Tensor weight = widen(layer.weight);
  const Ints lines = sequence(last, weight.rank() - 1);
  const Tensor squares =
      reduce(Combiner::Sum, transform(weight, [](const Expr& w) { return w * w; }), lines);
  const Tensor weights = relative_sizes(b, squeeze(squares, lines),
                                        [](const Index&) { return cast(DType::F32, kFloor); });
  return b.emit(compute(weights.shape(), [&](const Index& i) {
    return select(rows(i) > 0, sqrt(activations(i) / weights(i)), 1);
  }));
}

}  // namespace

Tensor activation_totals(const Layer& layer) {
  const int64_t channels = layer.channels();
  const Expr count = element_count(without(layer.data.shape(), layer.data.rank() - 1));
  const Tensor rows = cast(DType::F64, reshape(layer.data, {count, channels}));
  return compute(joined(layer.experts(), {channels + 1}), [&](const Index& i) {
    const Range own =
        layer.ends.empty() ? Range{0, count} : GroupedMatmul::rows_of(layer.ends[0], i[0], count);
    return reduce_over(Combiner::Sum, {own.count}, [&](const Index& row) {
      const Expr x = guard(i.back() < channels, rows({own.first + row[0], i.back()}), 1);
      return x * x;
    });
  });
}

bool has_totals_like(const Node& node, const Tensor& totals) {
  const Layer layer = Layer::of(node);
  return layer.groups() == 1 && totals.shape() == activation_totals(layer).shape();
}

// The operands are widened, so that scaling them rounds nothing more.
Value emit_weighted(Builder& b, const Node& node, Dequantise op, const Tensor& totals) {
  const Layer layer = Layer::of(node);
  const Value scales = channel_scales(b, layer, totals);
  const Tensor weight = widen(node.inputs[Matmul::kRight]);
  const Tensor scaled = compute(weight.shape(), [&](const Index& i) {
    return weight(i) * scales(joined(part(i, 0, scales.rank() - 1), {i[op.axis]}));
  });
  const Tensor factors =
      layer.for_each_row(b, b.emit(transform(scales, [](const Expr& s) { return 1 / s; })));
  const Tensor data(factors.shape(), widen(layer.data.element()) * factors.element());
  op.dtype = DType::F32;
  return b.emit(
      node.op,
      joined({move_axis(data, data.rank() - 1, 1), b.emit(op, round_weights(b, op, scaled))},
             mapped(part(node.inputs, 2), [](const Tensor& x) { return widen(x); })));
}

}  // namespace flambeau
