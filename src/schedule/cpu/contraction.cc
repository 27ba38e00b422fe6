// A task multiplies its block into memory of its own, and then sends each result through the
// epilogue.
#include "expr/traverse.h"
#include "schedule/cpu/gemm.h"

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
  multiply_packed(tiling, block, block.plain_epilogue(tiling.epilogue));
}

void write_tiled(const Gemm& /*op*/, const Tiling& /*tiling*/) {
  throw UnsupportedError("gemm is for a GPU; a CPU takes packed_matmul");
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
                  const Index at{block.panel(constant(column / kPanelWidth)), group,
                                 column % kPanelWidth};
                  const Expr total = block.total(0, r, column);
                  w.store(total, combine(Combiner::Sum, total,
                                         op.share(tiling.in, block.first_row() + r, at, sum)));
                },
            .beside = prefetch,
            .in_pairs = true,
        });
  });
  block.plain_epilogue(tiling.epilogue).write(0, block.rows());
}

}  // namespace flambeau
