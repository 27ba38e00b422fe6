// A 3x3 convolution by Winograd's method, F(m x m, 3 x 3), where m is `side`. The result is cut
// into Winograd tiles of m x m pixels, which are not the register tiles of a microkernel. A tile's
// *window* is its receptive field. Each window and each filter is transformed to (m + 2)^2 points,
// where the convolution is one product for each point, rather than nine for each pixel.
//
// The transform mixes a tile's whole window, so its rounding errors reach every pixel. A tile
// that this would harm is marked `direct`: its window is not transformed, and its pixels are summed
// tap by tap. passes/lower/winograd.cc chooses those tiles.
#pragma once

#include "graph/ops/lowered/contraction.h"
#include "loops/writer.h"

namespace flambeau {

/// The input, filter and output transforms, for a side of 2 or 4. Each acts on a row-major tile.
class Winograd {
 public:
  explicit Winograd(int64_t side);

  int64_t span() const { return side_ + 2; }
  /// The grid of tiles, [batch, rows, columns], for a result of [batch, height, width, ...].
  Shape tiles(const Shape& result) const;

  Exprs from_window(const Exprs& window) const { return apply(window_, window); }
  Exprs to_pixels(const Exprs& points) const { return apply(pixels_, points); }
  /// From [filters, channels, 3, 3] to [points, filters, channels].
  Tensor from_filters(const Tensor& weight) const;
  /// The filter transform for one filter and channel, in few operations. Each point must still be
  /// multiplied by its `missing_factor`.
  Exprs from_taps(const Exprs& taps) const;
  Expr missing_factor(const Expr& point) const;
  /// The output transform's weight for one point in one pixel of a tile.
  Expr output_coefficient(const Expr& point, const Expr& row, const Expr& column) const;
  /// For a direct tile: the point that holds the input which `tap` reads for the given pixel.
  Expr point_under(const Expr& row, const Expr& column, const Expr& tap) const {
    return (row + tap / 3) * span() + column + tap % 3;
  }

 private:
  using Matrix = std::vector<std::vector<double>>;
  static Exprs apply(const Matrix& matrix, const Exprs& tile);

  int64_t side_;
  std::vector<double> points_;  ///< The interpolation points, except infinity.
  Matrix window_, filter_, pixels_;
};

/// (data [batch, height, width, channels], direct [tiles]) to [tiles, points, channels]. The
/// data is padded with zeros.
struct WinogradWindows {
  enum Operand : uint8_t { kData, kDirect };

  int64_t side = 2;
  Ints padding;

  static constexpr std::string_view name = "winograd_windows";
  static auto fields() {
    return std::tuple{Field{"side", &WinogradWindows::side},
                      Field{"padding", &WinogradWindows::padding}};
  }
  bool operator==(const WinogradWindows&) const = default;

  TensorType infer(Operands& in) const;
  void write(Writer& w, const Tensors& in, const Array& out) const;
  static Access access(int64_t /*operand*/) { return Access::Hot; }
  /// The convolution's output shape, without the filter axis.
  Shape pixels(const Shape& data) const;
};

/// (windows [points, tiles, channels], packed filters for each point, direct [tiles], packed
/// filters for each of the nine taps) to the convolution's result, of `shape`: [batch, height,
/// width, filters].
struct WinogradProduct {
  enum Operand : uint8_t { kWindows, kFilters, kDirect, kTaps };

  int64_t side = 2;
  Shape shape;

  static constexpr std::string_view name = "winograd_product";
  static auto fields() {
    return std::tuple{Field{"side", &WinogradProduct::side},
                      Field{"shape", &WinogradProduct::shape}};
  }
  bool operator==(const WinogradProduct&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  Cost cost(const Tensors& in) const;
  /// The product for each point, of the first two operands.
  Contraction contraction() const { return {shape[3]}; }
};

/// Like WinogradProduct, from (windows, direct, the parts of the filters for each tap). It
/// transforms the filters on the fly, so that they are stored only once, and may be in a narrow
/// format.
struct CompactWinogradProduct {
  enum Operand : uint8_t { kWindows, kDirect, kTaps };

  int64_t side = 2;
  Shape shape;
  Encoding taps = {.packing = Packing::Panels};

  static constexpr std::string_view name = "compact_winograd_product";
  static auto fields() {
    return std::tuple{Field{"side", &CompactWinogradProduct::side},
                      Field{"shape", &CompactWinogradProduct::shape},
                      Field{"taps", &CompactWinogradProduct::taps}};
  }
  bool operator==(const CompactWinogradProduct&) const = default;

  TensorType infer(Operands& in) const;
  Tensor define(const Tensors& in) const;
  Cost cost(const Tensors& in) const;
  static Access access(int64_t operand) { return operand == kTaps ? Access::Stored : Access::Hot; }
  Encoded taps_in(const Tensors& in) const { return {taps, part(in, kTaps), shape[3]}; }
};

void write_tiled(const WinogradProduct& op, const Tiling& tiling);
void write_tiled(const CompactWinogradProduct& op, const Tiling& tiling);

}  // namespace flambeau
