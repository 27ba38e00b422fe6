// A task multiplies its block into memory of its own, and then sends each result through the
// epilogue.
#include "expr/traverse.h"
#include "schedule/cpu/packed_product.h"

namespace flambeau {

void write_tiled(const PackedMatmul& op, const Tiling& tiling) {
  const Tensor& left = tiling.in[0];
  const ResultBlock block(
      tiling, {.dtype = op.compute == Compute::Bf16 ? DType::F32 : widened(left.dtype()),
               .batches = part(left.shape(), 0, left.rank() - 2),
               .matrices = {},
               .rows = left.size(-2),
               .depth = left.size(-1),
               .columns = op.columns,
               .most_rows = 216});
  multiply_packed(tiling, block, block.plain_epilogue(tiling.sink));
}

// Each group is a product of its own, in integers, which is then scaled into the totals.
void write_tiled(const QuantisedMatmul& op, const Tiling& tiling) {
  Writer& w = tiling.w;
  const Tensor &rows = tiling.in[0], &words = tiling.in[1], &scales = tiling.in[2];
  const ResultBlock block(tiling,
                          {.dtype = DType::F32,
                           .batches = {},
                           .matrices = {},
                           .rows = rows.size(0),
                           .depth = rows.size(1) * kGroupSize,
                           .columns = op.columns,
                           .most_rows = 56,  // Their totals should stay in the first-level cache.
                           .unpacks = true});
  const Tile& tile = block.tile();
  block.clear(0);
  w.loop("group", rows.size(1), [&](const Expr& group) {
    // The weights of the next task, which follow in memory.
    const auto prefetch = [&](const Expr& first_row, const Index& step, int64_t steps) {
      const int64_t steps_in_word = WeightFormat{op.bits}.steps_in_word();
      w.branch(eq(first_row, 0), [&] {
        for (const int64_t p : sequence(tile.panels, 2 * tile.panels)) {
          for (const int64_t k : sequence(0, steps / steps_in_word)) {
            w.prefetch(words({block.panel(0) + p, group, step[0] / steps_in_word + k, 0}));
          }
        }
      });
    };
    for (const int64_t p : sequence(tile.panels, 2 * tile.panels)) {
      w.prefetch(scales({block.panel(0) + p, group, 0}));
    }
    write_tiles(
        w, tile,
        {
            .dtype = DType::I32,
            .rows = block.rows(),
            .rows_like = rows.size(0),
            .depth = {kGroupSteps},
            .left =
                [&](const Expr& r, const Index& step) {
                  return rows({block.first_row() + r, group, step[0]});
                },
            .right =
                [&](const Index& step, int64_t p, const Expr& lane) {
                  return WeightFormat{op.bits}.pair(words, {block.panel(p), group, lane}, step[0]);
                },
            .finish =
                [&](const Expr& r, const Expr& column, const Expr& sum) {
                  const Index at{block.panel(estimate(column / kPanelWidth)), group,
                                 column % kPanelWidth};
                  const Expr total = block.total(0, r, column);
                  w.store(total, combine(Combiner::Sum, total,
                                         op.share(tiling.in, block.first_row() + r, at, sum)));
                },
            .beside = prefetch,
            .in_pairs = true,
        });
  });
  block.plain_epilogue(tiling.sink).write(0, block.rows());
}

void write_tiled(const WinogradProduct& op, const Tiling& tiling) {
  constexpr int64_t kMostSquares = 24;  // All their points should stay in the second-level cache.
  const Winograd method(op.side);
  Writer& w = tiling.w;
  const Tensor& windows = tiling.in[0];
  const ResultBlock block(tiling, {.dtype = DType::F32,
                                   .batches = {},
                                   .matrices = {windows.size(0)},
                                   .rows = windows.size(1),
                                   .depth = windows.size(2),
                                   .columns = op.shape[3],
                                   .most_rows = kMostSquares});
  const Array pixels = w.allocate("pixels", DType::F32, op.side * op.side * kPanelWidth);
  multiply_packed(tiling, block);
  w.loop("row", block.rows(), [&](const Expr& row) {
    const Index square = unflatten(block.first_row() + row, method.squares(op.shape));
    const Expr image = w.let("image", square[0]), top = w.let("top", square[1] * op.side),
               left = w.let("left", square[2] * op.side);
    block.for_panels([&](const Expr& start) {
      w.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
        const Exprs points = mapped(sequence(0, method.span() * method.span()), [&](int64_t point) {
          return w.let("point", block.total(point, row, start + lane));
        });
        int64_t pixel = 0;
        for (const Expr& value : method.to_pixels(points)) {
          w.store(pixels[pixel++ * kPanelWidth + lane], value);
        }
      });
      w.loops({min(op.shape[1] - top, op.side), min(op.shape[2] - left, op.side)},
              [&](const Index& i) {
                block.for_columns(start, [&](const Expr& lane, const Expr& column) {
                  tiling.sink({image, top + i[0], left + i[1], column},
                              pixels[(i[0] * op.side + i[1]) * kPanelWidth + lane]);
                });
              });
    });
  });
}

}  // namespace flambeau
