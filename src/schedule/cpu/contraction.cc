// A task multiplies its block into memory of its own, and then sends each result through the
// epilogue.
#include "schedule/cpu/block.h"
#include "schedule/cpu/generators.h"

namespace flambeau {

void write_tiled(Writer& w, const PackedMatmul& op, const Tensors& in, const Sink& sink,
                 const Target& target) {
  constexpr int64_t kMostRows = 216;
  BlockProduct block(w, in, op.columns, target, kMostRows, in[0].rank() - 2);
  block.multiply();
  w.loop("row", block.rows(), [&](const Expr& row) {
    block.for_panels([&](const Expr& start) {
      block.for_columns(start, [&](const Expr& lane, const Expr& column) {
        sink(joined(block.batch(), {block.first_row() + row, column}),
             block.total(0, row, start + lane));
      });
    });
  });
}

void write_tiled(Writer& w, const WinogradProduct& op, const Tensors& in, const Sink& sink,
                 const Target& target) {
  constexpr int64_t kMostSquares = 24;  // All their points should stay in the second-level cache.
  const Winograd method(op.side);
  BlockProduct block(w, in, op.shape[3], target, kMostSquares, 0);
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
                  sink({image, top + i[0], left + i[1], column},
                       pixels[(i[0] * op.side + i[1]) * kPanelWidth + lane]);
                });
              });
    });
  });
}

}  // namespace flambeau
