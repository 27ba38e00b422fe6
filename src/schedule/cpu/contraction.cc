// The generator for contractions.
//   parallel for each block of MC rows and NR columns
//     of floats:    the GEMM of schedule/cpu/gemm.cc
//     of integers:  for each quantisation block of K
//                     for each MR rows       the microkernel, which sums in int32
//                       scale the sums, and add them to the block's float32 totals
//                   epilogue
#include "expr/traverse.h"
#include "schedule/cpu/gemm.h"

namespace flambeau {
namespace {

/// MC for floats. It is whole tiles of 4, 6 or 8 rows, and enough of them that fetching B's panels
/// takes a small part of the time.
constexpr int64_t kMc = 216;

/// MC for integers. Every block of K updates all the totals, so they get a third of L1.
int64_t quantised_mc(const Target& target) {
  constexpr int64_t kRowBytes = 3 * kPanelWidth * sizeof(float);  // At the usual NR.
  return target.l1_bytes / 3 / kRowBytes;
}

void write_quantised_block(Writer& w, const Factors& factors, const ResultBlock& block,
                           const Expr& k_block) {
  const Encoded &left = factors.left, &right = factors.right;
  const NumberFormat& format = right.format();
  const Tile& tile = block.tile();
  const auto in_left = [&](const Expr& row, const Expr& k) {
    return joined(block.batch(), {block.first_row() + row, k});
  };
  const auto in_right = [&](const Expr& panel, const Expr& lane, const Expr& k) {
    return joined(block.batch(), {right.line_in_panel(panel, lane), k});
  };
  const Expr first_step = k_block * format.steps_in_block();
  const auto a = [&](const Expr& row, const Index& k) {
    return left.step(in_left(row, first_step + k[0]));
  };
  const auto b = [&](const Index& k, int64_t panel, const Expr& lane) {
    return right.step(in_right(block.panel(panel), lane, first_step + k[0]));
  };
  const auto store = [&](const Expr& row, const Expr& column, const Expr& sum) {
    const Expr panel = block.panel(constant(column / kPanelWidth));
    const Expr term = factors.dequantise(in_left(row, k_block),
                                         in_right(panel, column % kPanelWidth, k_block), sum);
    const Expr total = block.total(0, row, column);
    w.store(total, combine(Combiner::Sum, total, term));
  };
  // The first tile asks for the same block of the next task's panels.
  const Exprs next_panels =
      mapped(sequence(tile.panels, 2 * tile.panels), [&](int64_t p) { return block.panel(0) + p; });
  const auto prefetch = [&](const Expr& first_row, const Index& k, int64_t steps) {
    const Expr first_word = (first_step + k[0]) / format.steps_in_word();
    w.branch(eq(first_row, 0), [&] {
      for (const Expr& panel : next_panels) {
        for (const int64_t word : sequence(0, steps / format.steps_in_word())) {
          w.prefetch(right.word(in_right(panel, 0, first_word + word)));
        }
      }
    });
  };
  for (const Expr& panel : next_panels) w.prefetch(right.scale(in_right(panel, 0, k_block)));
  write_tiles(w, tile,
              {.dtype = factors.accumulator(),
               .m = block.rows(),
               .remainder_hint = left.lines(),
               .k = {format.steps_in_block()},
               .a = a,
               .b = b,
               .store = store,
               .prefetch = prefetch,
               .multiply_add = std::bind_front(&Factors::multiply_add, &factors)});
}

}  // namespace

void write_tiled(const Contraction& op, const Tiling& tiling) {
  const Factors factors(op, tiling.in);
  const NumberFormat& format = *op.right.format;
  const ResultBlock::Plan plan{.dtype = factors.result,
                               .batches = factors.batch,
                               .matrices = {},
                               .m = factors.left.lines(),
                               .k = factors.left.steps(),
                               .n = op.columns,
                               .mc = format.is_quantised() ? quantised_mc(tiling.target) : kMc,
                               .unpacks = format.steps_in_word() > 1};
  ResultBlock::for_each(tiling, plan, [&](const ResultBlock& block) {
    const RowEpilogue epilogue = block.plain_epilogue(tiling.epilogue);
    if (!format.is_quantised()) return write_gemm(tiling, factors, block, epilogue);
    block.clear(0);
    tiling.w.loop(
        "block", factors.left.steps() / format.steps_in_block(),
        [&](const Expr& k_block) { write_quantised_block(tiling.w, factors, block, k_block); });
    epilogue.write(0, block.rows());
  });
}

}  // namespace flambeau
