#include "graph/ops/lowered/winograd.h"

#include <cmath>

#include "graph/ops/lowered/pack.h"
#include "loops/views.h"

namespace flambeau {
namespace {

/// The first `count` coefficients, lowest power first, of the polynomial with these roots.
std::vector<double> coefficients(const std::vector<double>& roots, int64_t count) {
  std::vector<double> result(count);
  result[0] = 1;
  for (const double root : roots) {
    for (int64_t k = count - 1; k >= 0; --k) {
      result[k] = (k > 0 ? result[k - 1] : 0) - root * result[k];
    }
  }
  return result;
}

Expr entry(const std::vector<std::vector<double>>& matrix, const Expr& row, const Expr& column) {
  Expr found = 0.0;
  for (size_t i = 0; i < matrix.size(); ++i) {
    for (size_t j = 0; j < matrix[i].size(); ++j) {
      if (!refuted(eq(column, j))) found = select(eq(row, i) && eq(column, j), matrix[i][j], found);
    }
  }
  return found;
}

Expr weighted_sum(const std::vector<double>& weights, const Exprs& terms) {
  // Starting from a weight of one saves a multiplication.
  const auto merit = [](double weight) { return std::pair(weight == 1, weight != 0); };
  const int64_t first = std::ranges::max_element(weights, {}, merit) - weights.begin();
  Expr sum = terms.at(first) * weights[first];
  for (int64_t k = 0; k < std::ssize(weights); ++k) {
    if (k != first && weights[k] != 0) sum = fma(terms.at(k), weights[k], sum);
  }
  return sum;
}

/// Checks the types of a product's windows (operand 0) and `direct` flags. Returns the channels.
Expr check_windows(Operands& in, int64_t side, const Shape& result, int64_t direct) {
  require(result.size() == 4, "expected a shape of four axes");
  require(in[0].rank() == 3, "expected windows of three axes, got ", in[0]);
  const Winograd method(side);
  const Expr tiles = element_count(method.tiles(result)), channels = in[0].shape[2];
  in.assume_type(0, "tensor of windows",
                 {DType::F32, {method.span() * method.span(), tiles, channels}});
  in.assume_type(direct, "mark of direct tiles", {DType::Bool, {tiles}});
  return channels;
}

}  // namespace

// Lagrange interpolation through these points and infinity. The points for a side of 4 are exact in
// binary, and give a third of the error of the usual points, 1 and 2.
Winograd::Winograd(int64_t side) : side_(side), pixels_(side == 4 ? 4 : 2) {
  require(side == 2 || side == 4, "expected a side of 2 or 4, got ", side);
  points_ =
      side == 2 ? std::vector<double>{0, 1, -1} : std::vector<double>{0, 0.625, -0.625, 1.5, -1.5};
  for (int64_t j = 0; j < std::ssize(points_); ++j) {
    double divisor = 1;
    for (const double other : without(points_, j)) divisor *= points_[j] - other;
    window_.push_back(coefficients(without(points_, j), span()));
    filter_.push_back({1 / divisor, points_[j] / divisor, points_[j] * points_[j] / divisor});
    for (int64_t i = 0; i < side; ++i) pixels_[i].push_back(std::pow(points_[j], i));
  }
  window_.push_back(coefficients(points_, span()));
  filter_.push_back({0, 0, 1});
  for (int64_t i = 0; i < side; ++i) pixels_[i].push_back(i == side - 1 ? 1 : 0);
}

Shape Winograd::tiles(const Shape& result) const {
  return {result[0], ceil_div(result[1], side_), ceil_div(result[2], side_)};
}

Exprs Winograd::apply(const Matrix& matrix, const Exprs& tile) {
  const int64_t width = std::ssize(matrix[0]);
  Exprs result;
  for (const std::vector<double>& down : matrix) {
    const Exprs row = mapped(sequence(0, width), [&](int64_t x) {
      const auto in_column = [&](int64_t y) { return tile.at(y * width + x); };
      return weighted_sum(down, mapped(sequence(0, width), in_column));
    });
    for (const std::vector<double>& across : matrix) result.push_back(weighted_sum(across, row));
  }
  return result;
}

Tensor Winograd::from_filters(const Tensor& weight) const {
  return compute({span() * span(), weight.size(0), weight.size(1)}, [&](const Index& i) {
    const auto factors = [&](const Expr& point) {
      return mapped(sequence(0, 3), [&](int64_t tap) { return entry(filter_, point, tap); });
    };
    const Exprs down = factors(i[0] / span()), across = factors(i[0] % span());
    Expr sum = 0.0;
    for (const int64_t tap : sequence(0, 9)) {
      const Expr factor = down[tap / 3] * across[tap % 3];
      sum = sum + factor * cast(DType::F64, weight({i[1], i[2], tap / 3, tap % 3}));
    }
    return cast(weight.dtype(), sum);
  });
}

// Evaluates three taps as a quadratic at each point. Points x and -x share its even part.
Exprs Winograd::from_taps(const Exprs& taps) const {
  const auto at = [&](int64_t point, const Exprs& g) {
    if (point == span() - 1) return g[2];
    const double x = points_[point];
    return x == 0 ? g[0] : fma(g[1], x, fma(g[2], x * x, g[0]));
  };
  return mapped(sequence(0, span() * span()), [&](int64_t point) {
    return at(point % span(), mapped(sequence(0, 3), [&](int64_t x) {
                return at(point / span(), {taps[x], taps[3 + x], taps[6 + x]});
              }));
  });
}

Expr Winograd::missing_factor(const Expr& point) const {
  const auto factor = [&](const Expr& j) {
    return entry(filter_, j, select(eq(j, span() - 1), 2, 0));
  };
  return cast(DType::F32, factor(point / span()) * factor(point % span()));
}

Expr Winograd::output_coefficient(const Expr& point, const Expr& row, const Expr& column) const {
  return entry(pixels_, row, point / span()) * entry(pixels_, column, point % span());
}

Shape WinogradWindows::pixels(const Shape& data) const {
  return {data[0], data[1] + 2 * padding[0] - 2, data[2] + 2 * padding[1] - 2};
}

TensorType WinogradWindows::infer(Operands& in) const {
  in.require_count(2, 2);
  require(in[kData].rank() == 4 && in[kData].dtype == DType::F32 && padding.size() == 2,
          "expected float32 images and two paddings, got ", in[kData]);
  const Winograd method(side);
  const Expr tiles = element_count(method.tiles(pixels(in[kData].shape)));
  in.assume_type(kDirect, "mark of direct tiles", {DType::Bool, {tiles}});
  return {DType::F32, {tiles, method.span() * method.span(), in[kData].shape[3]}};
}

void WinogradWindows::write(Writer& w, const Tensors& in, const Array& out) const {
  const Tensor& x = in[kData];
  const Winograd method(side);
  const Shape grid = method.tiles(pixels(x.shape())),
              shape{element_count(grid), method.span() * method.span(), x.size(3)};
  const Index tile = w.tasks(grid, element_count(shape) * 4);
  const auto place = [&](int64_t axis, const Expr& k) {
    return w.let("place", tile[axis] * side + k - padding[axis - 1]);
  };
  const auto pixel = [&](const Expr& row, const Expr& column, const Expr& channel) {
    return read_or(x, {tile[0], row, column, channel}, 0);
  };
  const auto store = [&](const Expr& point, const Expr& channel, const Expr& value) {
    w.store(out[flatten({flatten(tile, grid), point, channel}, shape)], value);
  };
  const auto copy = [&] {
    w.loops({method.span(), method.span()}, [&](const Index& i) {
      const Expr row = place(1, i[0]), column = place(2, i[1]);
      w.vector_loop(x.size(3), kPanelWidth, [&](const Expr& channel) {
        store(i[0] * method.span() + i[1], channel, pixel(row, column, channel));
      });
    });
  };
  const auto transform = [&] {
    const Ints steps = sequence(0, method.span());
    const Exprs rows = mapped(steps, [&](int64_t k) { return place(1, k); });
    const Exprs columns = mapped(steps, [&](int64_t k) { return place(2, k); });
    w.vector_loop(x.size(3), kPanelWidth, [&](const Expr& channel) {
      Exprs window;
      for (const Expr& row : rows) {
        for (const Expr& column : columns) {
          window.push_back(w.let("pixel", pixel(row, column, channel)));
        }
      }
      int64_t point = 0;
      for (const Expr& value : method.from_window(window)) store(point++, channel, value);
    });
  };
  w.branch(in[kDirect]({flatten(tile, grid)}), copy, transform);
}

TensorType WinogradProduct::infer(Operands& in) const {
  in.require_count(4, 4);
  const Expr channels = check_windows(in, side, shape, kDirect);
  const Shape panels{ceil_div(shape[3], kPanelWidth), channels, kPanelWidth};
  in.assume_type(kFilters, "tensor of filters", {DType::F32, joined({in[0].shape[0]}, panels)});
  in.assume_type(kTaps, "tensor of taps", {DType::F32, joined({9}, panels)});
  return {DType::F32, shape};
}

// The default cost would be too high: `define` repeats each product for every pixel that uses it,
// and the taps are only read for direct tiles, which are rare.
Cost WinogradProduct::cost(const Tensors& in) const {
  const Expr operations = 2 * element_count(in[kWindows].shape()) * shape[3];
  return {operations, with(cost_of(0, in).reads, kTaps, 0)};
}

Tensor WinogradProduct::define(const Tensors& in) const {
  const Winograd method(side);
  const Tensor &windows = in[kWindows], &direct = in[kDirect],
               taps = Pack().unpack(in[kTaps], shape[3]);
  const Tensor products = contraction().define(in);
  return compute(shape, [&](const Index& i) {
    const Expr tile = flatten({i[0], i[1] / side, i[2] / side}, method.tiles(shape));
    const Expr row = i[1] % side, column = i[2] % side;
    const Expr by_taps = reduce_over(Combiner::Sum, {9, windows.size(2)}, [&](const Index& k) {
      return windows({method.point_under(row, column, k[0]), tile, k[1]}) *
             taps({k[0], k[1], i[3]});
    });
    const Expr by_points = reduce_over(Combiner::Sum, {products.size(0)}, [&](const Index& point) {
      return cast(DType::F32, method.output_coefficient(point[0], row, column)) *
             products({point[0], tile, i[3]});
    });
    return select(direct({tile}), by_taps, by_points);
  });
}

TensorType CompactWinogradProduct::infer(Operands& in) const {
  in.require_count(kTaps + taps.part_count(), kTaps + taps.part_count());
  taps.check();
  const bool is_narrow =
      taps.format->element == DType::I16 && taps.block > 0 && taps.block % kPanelWidth == 0;
  require(taps.packing == Packing::Panels && !taps.has_sums &&
              (is_narrow || taps == Encoding{.packing = Packing::Panels}),
          "expected taps in panels: floats, or blocks that unpack to int16");
  const Expr channels = check_windows(in, side, shape, kDirect);
  const int64_t block = std::max<int64_t>(taps.block, 1);
  int64_t next = kTaps;
  for (const TensorType& type :
       taps.types({9, shape[3], ceil_div(channels, block) * block}, DType::F32, DType::BF16)) {
    in.assume_type(next++, "tensor of taps", type);
  }
  return {DType::F32, shape};
}

Cost CompactWinogradProduct::cost(const Tensors& in) const {
  return cost_of(2 * element_count(in[kWindows].shape()) * shape[3], in);
}

Tensor CompactWinogradProduct::define(const Tensors& in) const {
  const Tensor numbers = slice(taps_in(in).decoded(), 2, 0, in[kWindows].size(2), 1);
  const Tensor weight = reshape(move_axis(numbers, 0, 2), {shape[3], numbers.size(2), 3, 3});
  const Pack pack{true};
  return WinogradProduct{side, shape}.define({in[kWindows],
                                              pack.define({Winograd(side).from_filters(weight)}),
                                              in[kDirect], pack.define({numbers})});
}

}  // namespace flambeau
