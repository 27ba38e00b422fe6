#include "schedule/cpu/tile.h"

namespace flambeau {
namespace {

/// Each row needs an address, and x86-64 has few registers for them.
constexpr int64_t kMostRows = 8;

void write_tile(Writer& w, const Tile& tile, const TileProduct& product, const Expr& first_row) {
  const Ints rows = sequence(0, tile.rows), panels = sequence(0, tile.panels);
  w.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
    const Array sums = w.allocate("sums", product.dtype, tile.rows * tile.panels);
    for (const int64_t i : sequence(0, tile.rows * tile.panels)) {
      w.store(sums[i], cast(product.dtype, 0));
    }
    w.loops(product.depth, [&](const Index& k) {
      if (product.beside) product.beside(first_row, k);
      const Exprs right = mapped(
          panels, [&](int64_t p) { return w.let("right", widen(product.right(k, p, lane))); });
      for (const int64_t r : rows) {
        const Expr left = w.let("left", widen(product.left(first_row + r, k)));
        for (const int64_t p : panels) {
          const Expr sum = sums[r * tile.panels + p];
          w.store(sum, combine(Combiner::Sum, sum, left * right[p]));
        }
      }
    });
    for (const int64_t r : rows) {
      for (const int64_t p : panels) {
        product.finish(first_row + r, p * kPanelWidth + lane, sums[r * tile.panels + p]);
      }
    }
  });
}

}  // namespace

// A panel of float32 takes two AVX2 registers, for a tile of 6 x 16. It takes one AVX-512
// register, and 8 x 48 is best there unless another width divides the columns.
Tile Tile::fitting(const Target& target, DType dtype, const Expr& columns) {
  const int64_t per_panel =
      std::max<int64_t>(kPanelWidth * size_of(dtype) / target.vector_bytes, 1);
  int64_t panels = 1;
  if (target.vector_registers >= 32 && per_panel == 1) {
    const Expr count = ceil_div(columns, kPanelWidth);
    const Ints choices{3, 4, 2};
    const auto even = std::ranges::find_if(choices, [&](int64_t n) { return (count % n).is(0); });
    panels = even != choices.end() ? *even : count.is(1) ? 1 : 3;
  }
  const int64_t per_row = panels * per_panel;
  const int64_t spare =
      target.vector_registers - per_row - 1;  // Less the right operand and one element.
  return {std::min(spare / per_row, kMostRows), panels};
}

void write_tiles(Writer& w, const Tile& tile, const TileProduct& product) {
  const Expr whole = product.rows / tile.rows;
  w.loop("tile", whole, [&](const Expr& t) { write_tile(w, tile, product, t * tile.rows); });
  for (const int64_t height : sequence(1, tile.rows)) {
    if (refuted(eq(product.rows_like % tile.rows, height))) continue;
    w.branch(eq(product.rows % tile.rows, height),
             [&] { write_tile(w, {height, tile.panels}, product, whole * tile.rows); });
  }
}

}  // namespace flambeau
