// The products and the output transform of Winograd's method.
//   parallel for each block of Winograd tiles and of filters
//     for each point                 a matmul over the channels, unless all the tiles are direct.
//                                    Compact filters are first transformed, KC channels at a time
//     for each Winograd tile and panel
//       its pixels                   by the output transform or, if it is direct, tap by tap
//       epilogue
#include "loops/reduction.h"
#include "schedule/cpu/gemm.h"
#include "schedule/cpu/generators.h"

namespace flambeau {
namespace {

/// The operands of a WinogradProduct or a CompactWinogradProduct.
struct Product {
  int64_t side;
  Shape shape;
  Tensor windows, direct;
  Encoded taps;

  /// A small image has few Winograd tiles, so its tasks must come from its filters.
  ResultBlock::Plan plan(int64_t most_tiles) const {
    return {.dtype = DType::F32,
            .batches = {},
            .matrices = {windows.size(0)},
            .m = windows.size(1),
            .k = windows.size(2),
            .n = shape[3],
            .mc = most_tiles,
            .may_narrow = true};
  }
};

class WinogradWriter {
 public:
  WinogradWriter(const Product& op, const Tiling& tiling, const ResultBlock& block)
      : w_(tiling.w),
        op_(op),
        tiling_(tiling),
        method_(op.side),
        windows_(op.windows),
        block_(block),
        pixels_(w_.allocate("pixels", DType::F32, op.side * op.side * block.tile().nr())) {}

  /// `multiply` makes the totals of every point.
  void write(const std::function<void()>& multiply) {
    w_.branch(!are_direct(Combiner::Min), multiply);
    if (op_.taps.format().is_packed()) unpack_taps();
    w_.loop("row", block_.rows(), [&](const Expr& row) { finish_winograd_tile(row); });
  }

 private:
  Expr is_direct(const Expr& row) const { return op_.direct({block_.first_row() + row}); }
  /// Whether all of the block's Winograd tiles are direct (Combiner::Min), or any is (Max).
  Expr are_direct(Combiner combiner) const {
    const auto of_row = [&](const Index& row) { return is_direct(row[0]); };
    return lower_reductions(w_, reduce_over(combiner, {block_.rows()}, of_row), Reductions::Serial);
  }
  Expr pixel(const Expr& position, const Expr& column) const {
    return pixels_[position * block_.tile().nr() + column];
  }

  /// Converts the filters to floats, once for all of the block's direct Winograd tiles.
  void unpack_taps() {
    const Shape shape{9, block_.tile().panels, windows_.size(2), kPanelWidth};
    const Array floats = w_.allocate("taps", DType::F32, element_count(shape));
    const auto place = [=](const Index& at) { return floats[flatten(at, shape)]; };
    w_.branch(are_direct(Combiner::Max), [&] {
      w_.loop("panel", shape[1], [&](const Expr& panel) {
        w_.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
          w_.loops({9, shape[2]}, [&](const Index& i) {
            const Index at{i[0], panel, i[1], lane};
            w_.store(place(at), tap_(at));
          });
        });
      });
    });
    tap_ = place;
  }

  void finish_winograd_tile(const Expr& row) {
    const Index winograd_tile = unflatten(block_.first_row() + row, method_.tiles(op_.shape));
    const Expr image = w_.let("image", winograd_tile[0]);
    const Expr top = w_.let("top", winograd_tile[1] * op_.side),
               left = w_.let("left", winograd_tile[2] * op_.side);
    w_.branch(
        is_direct(row), [&] { sum_taps(row); },
        [&] { block_.for_panels([&](const Expr& start) { transform_points(row, start); }); });
    block_.for_panels([&](const Expr& start) {
      block_.for_columns(start, [&](const Expr& lane, const Expr& column) {
        w_.loops({min(op_.shape[1] - top, op_.side), min(op_.shape[2] - left, op_.side)},
                 [&](const Index& i) {
                   tiling_.epilogue({image, top + i[0], left + i[1], column},
                                    pixel(i[0] * op_.side + i[1], start + lane));
                 });
      });
    });
  }

  void transform_points(const Expr& row, const Expr& start) {
    w_.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
      const Exprs points = mapped(sequence(0, method_.span() * method_.span()), [&](int64_t point) {
        return w_.let("point", block_.total(point, row, start + lane));
      });
      int64_t position = 0;
      for (const Expr& value : method_.to_pixels(points)) {
        w_.store(pixel(position++, start + lane), value);
      }
    });
  }

  /// Computes a direct Winograd tile. Each register tile has four pixels as its rows.
  void sum_taps(const Expr& row) {
    const int64_t side = op_.side, count = side * side;
    const Expr winograd_tile = block_.first_row() + row;
    w_.vector_loop(count * block_.tile().nr(), kPanelWidth,
                   [&](const Expr& i) { w_.store(pixels_[i], cast(DType::F32, 0)); });
    write_tiles(
        w_, {.mr = 4, .panels = block_.tile().panels},
        {
            .dtype = DType::F32,
            .m = count,
            .remainder_hint = count,
            .blocks = {9},
            .k = {windows_.size(2)},
            .a =
                [&](const Expr& p, const Index& k) {
                  return windows_(
                      {method_.point_under(p / side, p % side, k[0]), winograd_tile, k[1]});
                },
            .b = [&](const Index& k, int64_t panel,
                     const Expr& lane) { return tap_({k[0], panel, k[1], lane}); },
            .store = [&](const Expr& p, const Expr& column, const Expr& sum,
                         const Index&) { w_.store(pixel(p, column), pixel(p, column) + sum); },
        });
  }

  Writer& w_;
  const Product& op_;
  const Tiling& tiling_;
  Winograd method_;
  const Tensor& windows_;
  const ResultBlock& block_;
  /// Indexed by tap, panel of the register tile, channel and lane.
  Formula tap_ = [this](const Index& i) {
    return op_.taps.number({i[0], op_.taps.line_in_panel(block_.panel(i[1]), i[3]), i[2]});
  };
  Array pixels_;  ///< One Winograd tile's pixels, for the register tile's NR filters.
};

/// Transforms the filters of KC channels, and multiplies by them while they are in the cache.
void multiply_by_taps(Writer& w, const Product& op, const ResultBlock& block) {
  constexpr int64_t kKc = 64;
  const Tile& tile = block.tile();
  const Winograd method(op.side);
  const Expr &points = op.windows.size(0), &channels = op.windows.size(2);
  // The gap between points keeps them out of each other's cache sets.
  const int64_t stride = kKc * tile.nr() + kPanelWidth;
  const Array filters = w.allocate("filters", DType::F32, points * stride);
  const auto place = [&](const Expr& point, const Expr& k, const Expr& panel, const Expr& lane) {
    return filters[point * stride + k * tile.nr() + panel * kPanelWidth + lane];
  };
  const auto transform = [&](const Expr& first, const Expr& count, const Expr& panel) {
    const int64_t run = op.taps.encoding().group();  // The channels that share a sub-scale.
    const Expr own_panel = w.let("panel", block.panel(panel));
    w.loop("run", ceil_div(count, run), [&](const Expr& r) {
      w.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
        const Expr line = op.taps.line_in_panel(own_panel, lane);
        w.loop("k", op.taps.format().is_packed() ? run : min(count - r * run, run),
               [&](const Expr& k) {
                 const Exprs taps = mapped(sequence(0, 9), [&](int64_t tap) {
                   return w.let("tap", op.taps.number({tap, line, first + r * run + k}));
                 });
                 int64_t point = 0;
                 for (const Expr& value : method.from_taps(taps)) {
                   w.store(place(point++, r * run + k, panel, lane), value);
                 }
               });
      });
    });
  };
  w.loop("kc", ceil_div(channels, kKc), [&](const Expr& which) {
    const Expr first = which * kKc, count = min(channels - first, kKc);
    w.loop("panel", tile.panels, [&](const Expr& panel) { transform(first, count, panel); });
    w.loop("point", points, [&](const Expr& point) {
      const Expr factor = w.let("factor", method.missing_factor(point));
      write_tiles(w, tile,
                  {
                      .dtype = DType::F32,
                      .m = block.rows(),
                      .remainder_hint = block.remainder_hint(),
                      .k = {count},
                      .a =
                          [&](const Expr& row, const Index& k) {
                            return op.windows({point, block.first_row() + row, first + k[0]});
                          },
                      .b = [&](const Index& k, int64_t p,
                               const Expr& lane) { return place(point, k[0], p, lane); },
                      .store =
                          [&](const Expr& row, const Expr& column, const Expr& sum, const Index&) {
                            const Expr total = block.total(point, row, column);
                            w.store(total, fma(sum, factor, total));
                          },
                      .prologue =
                          [&](const Expr& row, const Expr& rows) {
                            w.branch(eq(which, 0), [&] { block.clear(point, row, rows); });
                          },
                  });
    });
  });
}

}  // namespace

void write_tiled(const WinogradProduct& op, const Tiling& tiling) {
  using enum WinogradProduct::Operand;
  // MC, in Winograd tiles. The totals for all 36 points take at most 280 KB, and so stay in L2.
  constexpr int64_t kMostWinogradTiles = 24;
  const Tensors& in = tiling.in;
  const Product product{op.side,
                        op.shape,
                        in[kWindows],
                        in[kDirect],
                        {{.packing = Packing::Panels}, {in[kTaps]}, op.shape[3]}};
  ResultBlock::for_each(tiling, product.plan(kMostWinogradTiles), [&](const ResultBlock& block) {
    WinogradWriter(product, tiling, block).write([&] {
      write_gemm(tiling, Factors(op.contraction(), in), block);
    });
  });
}

void write_tiled(const CompactWinogradProduct& op, const Tiling& tiling) {
  using enum CompactWinogradProduct::Operand;
  // Each block transforms its filters again, so blocks are larger, to spread that cost.
  constexpr int64_t kMostWinogradTiles = 54;
  const Tensors& in = tiling.in;
  const Product product{op.side, op.shape, in[kWindows], in[kDirect], op.taps_in(in)};
  ResultBlock::for_each(tiling, product.plan(kMostWinogradTiles), [&](const ResultBlock& block) {
    WinogradWriter(product, tiling, block).write([&] {
      multiply_by_taps(tiling.w, product, block);
    });
  });
}

}  // namespace flambeau
