#include "schedule/cpu/microkernel.h"

#include "expr/traverse.h"

namespace flambeau {
namespace {

/// Each row of A needs an address, and x86-64 has few registers for them.
constexpr int64_t kLargestMr = 8;

void write_step(Writer& w, const Tile& tile, const Microkernel& kernel, const Expr& first_row,
                const Array& sums, const Index& k, const Expr& lane) {
  const Exprs b = mapped(sequence(0, tile.panels),
                         [&](int64_t p) { return w.let("b", widen(kernel.b(k, p, lane))); });
  for (const int64_t r : sequence(0, tile.mr)) {
    const Expr a = w.let("a", widen(kernel.a(first_row + r, k)));
    for (const int64_t p : sequence(0, tile.panels)) {
      const Expr sum = sums[r * tile.panels + p];
      w.store(sum, kernel.multiply_add(a, b[p], sum));
    }
  }
}

void write_tile(Writer& w, const Tile& tile, const Microkernel& kernel, const Expr& first_row,
                int64_t unrolled) {
  w.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
    const Array sums = w.allocate("sums", kernel.dtype, tile.mr * tile.panels);
    for (const int64_t i : sequence(0, tile.mr * tile.panels)) {
      w.store(sums[i], cast(kernel.dtype, 0));
    }
    w.loops(without(kernel.k, std::ssize(kernel.k) - 1), [&](const Index& outer) {
      w.unrolled_loop(kernel.k.back(), unrolled, [&](const Expr& k, int64_t steps) {
        if (kernel.prefetch) kernel.prefetch(first_row, joined(outer, {k}), steps);
        for (const int64_t step : sequence(0, steps)) {
          write_step(w, tile, kernel, first_row, sums, joined(outer, {k + step}), lane);
        }
      });
    });
    for (const int64_t r : sequence(0, tile.mr)) {
      for (const int64_t p : sequence(0, tile.panels)) {
        kernel.store(first_row + r, p * kPanelWidth + lane, sums[r * tile.panels + p]);
      }
    }
  });
}

/// With 32 registers of a panel each, 8 x 48 is best unless another NR leaves less padding.
int64_t least_wasteful_panels(const Expr& n) {
  // The time that one panel takes in tiles of one to five, in percent of the best, as measured
  // with AVX-512. A narrow tile loads more for each multiply-add, and a wide one has fewer rows.
  constexpr std::array<int64_t, 5> kTimeOfPanel{160, 112, 100, 103, 106};
  constexpr int64_t kBestPanels = 3;
  if (!n.as_int()) return kBestPanels;
  return std::ranges::min(sequence(1, kTimeOfPanel.size() + 1), {}, [&](int64_t panels) {
    return constant(ceil_div(n, panels * kPanelWidth)) * panels * kTimeOfPanel.at(panels - 1);
  });
}

}  // namespace

// A panel of float32 takes two AVX2 registers, for a tile of 6 x 16, or one AVX-512 register.
Tile Tile::fitting(const Tiling& tiling, DType dtype, const Expr& m, const Expr& n, bool unpacks,
                   int64_t most_panels) {
  const Target& target = tiling.target;
  const int64_t panel_vectors =
      std::max<int64_t>(kPanelWidth * size_of(dtype) / target.vector_bytes, 1);
  const bool has_room = target.vector_registers >= 32 && panel_vectors == 1;
  const int64_t wanted =
      has_room ? tiling.knobs.choose("panels", least_wasteful_panels(n), {2, 3, 4, 5}) : 1;
  const int64_t panels = std::min(wanted, most_panels);
  const int64_t nr_vectors = panels * panel_vectors;
  const int64_t operand_registers = nr_vectors + 1;  // A row of B, and an element of A.
  const int64_t unpack_registers = unpacks ? nr_vectors + 2 : 0;  // B's words, a mask, a product.
  const int64_t accumulators = target.vector_registers - operand_registers - unpack_registers;
  const int64_t mr = std::min(accumulators / nr_vectors, kLargestMr);
  // Known rows are spread evenly: 49 run faster as seven tiles of 7 than as six of 8 and one of 1.
  const bool is_fixed = m.as_int() && proved(m > 0);
  return {is_fixed ? constant(ceil_div(m, ceil_div(m, mr))) : mr, panels, unpacks};
}

// Short tiles are unrolled only if they must be: there may be many heights of them, and little
// time goes to each.
void write_tiles(Writer& w, const Tile& tile, const Microkernel& kernel) {
  const Expr remainder = kernel.remainder_hint % tile.mr;
  w.loop("tile", ceil_div(kernel.m, tile.mr), [&](const Expr& t) {
    const Expr first = t * tile.mr;
    const Expr height = remainder.is(0) ? tile.mr : w.let("height", min(kernel.m - first, tile.mr));
    for (int64_t rows = tile.mr; rows > 0; --rows) {
      const bool is_whole = rows == tile.mr;
      if (!is_whole && refuted(eq(remainder, rows))) continue;
      w.branch(eq(height, rows), [&] {
        write_tile(w, {rows, tile.panels}, kernel, first,
                   is_whole || tile.unpacks ? kUnrolledSteps : 1);
      });
    }
    if (kernel.epilogue) kernel.epilogue(first, height);
  });
}

}  // namespace flambeau
