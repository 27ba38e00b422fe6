// A task multiplies its block into memory of its own, and then sends each result through the
// epilogue.
#include "schedule/cpu/block.h"
#include "schedule/cpu/generators.h"

namespace flambeau {

void write_tiled(const PackedMatmul& op, const Tiling& tiling) {
  constexpr int64_t kMostRows = 216;
  const Tensor& left = tiling.in[0];
  BlockProduct block(tiling, {op.paired ? DType::F32 : widened(left.dtype()), op.columns, kMostRows,
                              left.rank() - 2});
  const auto at = [&](const Expr& row, const Expr& column) {
    return joined(block.batch(), {row, column});
  };
  block.multiply({
      .accesses = [&](const Expr& row,
                      const Expr& column) { return tiling.sink.accesses(at(row, column)); },
      .write =
          [&](const Expr& first, const Expr& count) {
            block.for_panels([&](const Expr& start) {
              block.for_columns(start, [&](const Expr& lane, const Expr& column) {
                tiling.w.loop("row", count, [&](const Expr& row) {
                  tiling.sink(at(block.first_row() + first + row, column),
                              block.total(0, first + row, start + lane));
                });
              });
            });
          },
  });
}

void write_tiled(const WinogradProduct& op, const Tiling& tiling) {
  constexpr int64_t kMostSquares = 24;  // All their points should stay in the second-level cache.
  const Winograd method(op.side);
  Writer& w = tiling.w;
  BlockProduct block(tiling, {DType::F32, op.shape[3], kMostSquares, 0});
  const Array pixels = w.allocate("pixels", DType::F32, op.side * op.side * kPanelWidth);
  block.multiply();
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
