#include "schedule/cpu/microkernel.h"

#include "expr/dot.h"
#include "expr/traverse.h"

namespace flambeau {
namespace {

/// Each row needs an address, and x86-64 has few registers for them.
constexpr int64_t kMostRows = 8;

void write_step(Writer& w, const Tile& tile, const TileProduct& product, const Expr& first_row,
                const Array& sums, const Index& k, const Expr& lane) {
  const DType half = is_float(product.dtype) ? DType::BF16 : DType::I16;
  const Exprs right = mapped(sequence(0, tile.panels), [&](int64_t p) {
    return w.let("right", widen(product.right(k, p, lane)));
  });
  for (const int64_t r : sequence(0, tile.rows)) {
    const Expr left = w.let("left", widen(product.left(first_row + r, k)));
    for (const int64_t p : sequence(0, tile.panels)) {
      const Expr sum = sums[r * tile.panels + p];
      w.store(sum, product.in_pairs ? dot({half, half}, left, right[p], sum)
                                    : combine(Combiner::Sum, sum, left * right[p]));
    }
  }
}

void write_tile(Writer& w, const Tile& tile, const TileProduct& product, const Expr& first_row,
                int64_t unrolled) {
  w.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
    const Array sums = w.allocate("sums", product.dtype, tile.rows * tile.panels);
    for (const int64_t i : sequence(0, tile.rows * tile.panels)) {
      w.store(sums[i], cast(product.dtype, 0));
    }
    w.loops(without(product.depth, std::ssize(product.depth) - 1), [&](const Index& outer) {
      w.unrolled_loop(product.depth.back(), unrolled, [&](const Expr& k, int64_t steps) {
        if (product.beside) product.beside(first_row, joined(outer, {k}), steps);
        for (const int64_t step : sequence(0, steps)) {
          write_step(w, tile, product, first_row, sums, joined(outer, {k + step}), lane);
        }
      });
    });
    for (const int64_t r : sequence(0, tile.rows)) {
      for (const int64_t p : sequence(0, tile.panels)) {
        product.finish(first_row + r, p * kPanelWidth + lane, sums[r * tile.panels + p]);
      }
    }
  });
}

/// With AVX-512, 8 x 48 is best unless another width leaves less padding.
int64_t least_wasteful_panels(const Expr& columns) {
  const std::map<int64_t, int64_t> cost_of_panel{{1, 160}, {2, 112}, {3, 100}, {4, 103}, {5, 106}};
  if (!columns.as_int()) return 3;
  return std::ranges::min(sequence(1, 6), {}, [&](int64_t panels) {
    return constant(ceil_div(columns, panels * kPanelWidth)) * panels * cost_of_panel.at(panels);
  });
}

}  // namespace

// A panel of float32 takes two AVX2 registers, for a tile of 6 x 16, or one AVX-512 register.
Tile Tile::fitting(const Tiling& tiling, DType dtype, const Expr& rows, const Expr& columns,
                   bool unpacks) {
  const Target& target = tiling.target;
  const int64_t per_panel =
      std::max<int64_t>(kPanelWidth * size_of(dtype) / target.vector_bytes, 1);
  const int64_t panels =
      target.vector_registers >= 32 && per_panel == 1
          ? tiling.knobs.choose("panels", least_wasteful_panels(columns), {2, 3, 4, 5})
          : 1;
  const int64_t per_row = panels * per_panel;
  // Less the operands, and then the words, their mask and a product.
  const int64_t spare = target.vector_registers - (per_row + 1) - (unpacks ? per_row + 2 : 0);
  const int64_t most = std::min(spare / per_row, kMostRows);
  // Seven tiles of seven rows beat six of eight and one of one.
  const bool is_fixed = rows.as_int() && proved(rows > 0);
  return {is_fixed ? constant(ceil_div(rows, ceil_div(rows, most))) : most, panels, unpacks};
}

// Short tiles are unrolled only if they must be: there may be many kinds, and little time goes to
// them.
void write_tiles(Writer& w, const Tile& tile, const TileProduct& product) {
  w.loop("tile", ceil_div(product.rows, tile.rows), [&](const Expr& t) {
    const Expr first = t * tile.rows;
    const Expr height = (product.rows_like % tile.rows).is(0)
                            ? tile.rows
                            : w.let("height", min(product.rows - first, tile.rows));
    for (int64_t rows = tile.rows; rows > 0; --rows) {
      const bool is_whole = rows == tile.rows;
      if (!is_whole && refuted(eq(product.rows_like % tile.rows, rows))) continue;
      w.branch(eq(height, rows), [&] {
        write_tile(w, {rows, tile.panels}, product, first,
                   is_whole || tile.unpacks ? kUnrolledSteps : 1);
      });
    }
    if (product.after) product.after(first, height);
  });
}

}  // namespace flambeau
