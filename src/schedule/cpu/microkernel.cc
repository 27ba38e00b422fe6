#include "schedule/cpu/microkernel.h"

#include "expr/dot.h"
#include "expr/traverse.h"

namespace flambeau {
namespace {

/// Each row of A needs an address, and x86-64 has few registers for them.
constexpr int64_t kLargestMr = 8;

int64_t rows_in_dot(const std::optional<DotTypes>& dot) { return dot ? dot->rows() : 1; }

/// The sums of one tile, in a vector over the lanes of a panel.
class Sums {
 public:
  Sums(Writer& w, const Tile& tile, const Microkernel& kernel, Expr first_row, Expr lane)
      : w_(w),
        tile_(tile),
        kernel_(kernel),
        first_row_(std::move(first_row)),
        lane_(std::move(lane)),
        together_(rows_in_dot(kernel.dot)),
        groups_(constant(ceil_div(tile.mr, together_))),
        sums_(w.allocate("sums", kernel.dot ? kernel.dot->sum() : kernel.dtype,
                         groups_ * tile.panels)) {}

  void start(const Index& block) {
    for (const int64_t p : sequence(0, tile_.panels)) {
      const Expr first = kernel_.start ? w_.let("start", kernel_.start(column(p), block)) : 0;
      for (const int64_t g : sequence(0, groups_)) {
        w_.store(sum(g, p), cast(sums_.memory.type(), first));
      }
    }
  }

  void add_step(const Index& k) {
    const Exprs b = mapped(sequence(0, tile_.panels),
                           [&](int64_t p) { return w_.let("b", widen(kernel_.b(k, p, lane_))); });
    for (const int64_t g : sequence(0, groups_)) {
      // If an instruction takes two rows and MR is odd, the last row is used twice.
      const Exprs a = mapped(sequence(g * together_, (g + 1) * together_), [&](int64_t r) {
        return w_.let("a", widen(kernel_.a(first_row_ + std::min(r, tile_.mr - 1), k)));
      });
      for (const int64_t p : sequence(0, tile_.panels)) {
        w_.store(sum(g, p), kernel_.dot ? dot(*kernel_.dot, a, b[p], sum(g, p))
                                        : combine(Combiner::Sum, sum(g, p), a[0] * b[p]));
      }
    }
  }

  void store(const Index& block) {
    for (const int64_t r : sequence(0, tile_.mr)) {
      for (const int64_t p : sequence(0, tile_.panels)) {
        const Expr both = sum(r / together_, p);
        const Expr own = together_ == 1 ? both : element_of_word(DType::I32, both, r % together_);
        kernel_.store(first_row_ + r, column(p), own, block);
      }
    }
  }

 private:
  Expr sum(int64_t group, int64_t panel) const { return sums_[group * tile_.panels + panel]; }
  Expr column(int64_t panel) const { return panel * kPanelWidth + lane_; }

  Writer& w_;
  const Tile& tile_;
  const Microkernel& kernel_;
  Expr first_row_, lane_;
  int64_t together_, groups_;  ///< Rows in one instruction, and such groups in the tile.
  Array sums_;
};

void write_tile(Writer& w, const Tile& tile, const Microkernel& kernel, const Expr& first_row,
                int64_t unrolled) {
  w.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
    Sums sums(w, tile, kernel, first_row, lane);
    w.loops(kernel.blocks, [&](const Index& block) {
      sums.start(block);
      w.loops(without(kernel.k, std::ssize(kernel.k) - 1), [&](const Index& outer) {
        const auto round = [&](const Expr& k, int64_t positions) {
          const auto at = [&](int64_t step) {
            return joined(joined(block, outer), {k + step / kernel.steps, step % kernel.steps});
          };
          if (kernel.prefetch) kernel.prefetch(first_row, at(0), positions * kernel.steps);
          for (const int64_t step : sequence(0, positions * kernel.steps)) sums.add_step(at(step));
        };
        w.unrolled_loop(kernel.k.back(), std::max<int64_t>(unrolled / kernel.steps, 1), round);
      });
      sums.store(block);
    });
  });
}

/// The registers that the target's instruction needs beside one row of B and one element of A.
int64_t registers_for_dot(const Target& target, const std::optional<DotTypes>& dot,
                          int64_t nr_vectors) {
  if (!dot) return 0;
  const DotInstruction* instruction = target.find_dot(*dot);
  if (instruction == nullptr) return nr_vectors + 2;     // B's elements, one of A's, and a product.
  if (dot->form == DotForm::TwoRows) return nr_vectors;  // Its words are twice as long.
  if (instruction->gives == DotInstruction::kPairs) {
    return 2;  // The products, and a vector of ones.
  }
  return instruction->gives == DotInstruction::kProducts ? 1 : 0;
}

int64_t vectors_in_panel(const Target& target, DType dtype) {
  return std::max<int64_t>(kPanelWidth * size_of(dtype) / target.vector_bytes, 1);
}

/// With 32 registers that each hold a panel, 8 x 48 is best unless another NR leaves less padding.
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

/// The prover knows ranges, but not that a multiple of 2 or 4 skips some numbers.
bool may_equal(const Expr& e, int64_t number) {
  return !refuted(eq(e, number) && eq(e % 2, number % 2) && eq(e % 4, number % 4));
}

}  // namespace

// A panel of float32 takes two AVX2 registers, for a tile of 6 x 16, or one AVX-512 register.
Tile Tile::fitting(const Tiling& tiling, DType dtype, const Expr& m, const Expr& n,
                   const Needs& needs) {
  const Target& target = tiling.target;
  const int64_t panel_vectors = vectors_in_panel(target, dtype);
  int64_t panels = 1;
  if (target.vector_registers >= 32 && panel_vectors == 1) {
    const int64_t usual = least_wasteful_panels(needs.divides == 0 ? n : needs.divides);
    panels = std::min(tiling.knobs.choose("panels", usual, {2, 3, 4, 5}), needs.most_panels);
    while (needs.divides % (panels * kPanelWidth) != 0) --panels;
  }
  const int64_t nr_vectors = panels * panel_vectors;
  const int64_t operand_registers = nr_vectors + 1;  // A row of B, and an element of A.
  const int64_t accumulators = target.vector_registers - operand_registers -
                               registers_for_dot(target, needs.dot, nr_vectors);
  const int64_t together = rows_in_dot(needs.dot);
  const int64_t mr = std::min(accumulators / nr_vectors, kLargestMr) / together * together;
  // A fixed number of rows is spread evenly: 49 rows run faster as seven tiles of 7 than as six of
  // 8 and one of 1.
  const bool is_fixed = m.as_int() && proved(m > 0) && together == 1;
  return {is_fixed ? constant(ceil_div(m, ceil_div(m, mr))) : mr, panels};
}

Tile Tile::unpacking(const Target& target) const {
  const int64_t nr_vectors = panels * vectors_in_panel(target, DType::I32);
  // Reserves registers for B's words, their sub-scales and the unpacked row, and one each for a
  // mask, an element of A and a product.
  const int64_t accumulators = target.vector_registers - 3 * nr_vectors - 3;
  return {std::min({accumulators / nr_vectors, kMostUnpackingRows, mr}), panels};
}

// Partial tiles are unrolled only if they must be: there may be code for many heights, and little
// time is spent in each.
void write_tiles(Writer& w, const Tile& tile, const Microkernel& kernel) {
  const Expr remainder = kernel.remainder_hint % tile.mr;
  w.loop("tile", ceil_div(kernel.m, tile.mr), [&](const Expr& t) {
    const Expr first = t * tile.mr;
    const Expr height = remainder.is(0) ? tile.mr : w.let("height", min(kernel.m - first, tile.mr));
    if (kernel.prologue) kernel.prologue(first, height);
    for (int64_t rows = tile.mr; rows > 0; --rows) {
      const bool is_whole = rows == tile.mr;
      if (!is_whole && !may_equal(remainder, rows)) continue;
      w.branch(eq(height, rows), [&] {
        write_tile(w, {rows, tile.panels}, kernel, first,
                   is_whole || kernel.steps > 1 ? kUnrolledSteps : 1);
      });
    }
    if (kernel.epilogue) kernel.epilogue(first, height);
  });
}

}  // namespace flambeau
