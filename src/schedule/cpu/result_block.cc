#include "schedule/cpu/result_block.h"

#include "expr/traverse.h"

namespace flambeau {
namespace {

/// The rows of a block: whole tiles, and as even as they can be. Where `others`, the blocks along
/// the other axes, are too few for the threads, the rows are cut finer.
Expr rows_per_block(const Expr& rows, const Expr& others, int64_t most_tiles, const Tile& tile,
                    Knobs& knobs) {
  // Each block fetches its panels of B anew, which pays only over a few tiles.
  constexpr int64_t kFewestTiles = 3;
  // The knob counts the tasks for two threads. With several each, stealing evens out their loads.
  const Expr threads = max(thread_count(), 2);
  const Expr tasks = knobs.choose("tasks", 8, {2, 4, 8, 16, 32}) / 2 * threads;
  const Expr tiles = max(ceil_div(rows, tile.mr), 1);
  // An odd count of other blocks would leave a thread without its pair, so it is rounded down.
  const Expr to_balance = min(ceil_div(tasks, max(others, 2) / 2 * 2), tiles / kFewestTiles);
  const Expr to_fill_threads = min(ceil_div(thread_count(), max(others, 1)), tiles);
  const Expr blocks = max(ceil_div(tiles, most_tiles), max(to_balance, to_fill_threads));
  return (tiles.is(1) ? 1 : ceil_div(tiles, blocks)) * tile.mr;
}

}  // namespace

ResultBlock::ResultBlock(const Tiling& tiling, const Plan& plan)
    : w_(tiling.w),
      plan_(plan),
      tile_(Tile::fitting(tiling, plan.dtype, plan.m, plan.n, plan.unpacks)) {
  const Expr across = ceil_div(panel_count(), tile_.panels), batches = element_count(plan.batches);
  const int64_t most_tiles = constant(ceil_div(
      tiling.knobs.choose("rows", plan.mc, {plan.mc / 4, plan.mc / 2, plan.mc, plan.mc * 2}),
      tile_.mr));
  const Expr block_rows = rows_per_block(plan.m, across * batches, most_tiles, tile_, tiling.knobs);
  mc_ = std::clamp<int64_t>(ceil_div(plan.m, tile_.mr)->range.hi, 1, most_tiles) * tile_.mr;

  // Neighbouring tasks read the same part of the larger operand, which is then read from memory
  // once.
  const Expr down = ceil_div(plan.m, block_rows);
  const int64_t outside = tiling.knobs.choose("rows_outside", -1, {0, 1});
  const Expr rows_outside = outside < 0 ? plan.m >= plan.n : Expr(outside == 1);
  constexpr int64_t kWorkOfPanelStep =
      4;  // Its 16 multiply-adds take as long as 4 plain operations.
  const Expr steps = batches * element_count(plan.matrices) * plan.m * plan.k * panel_count();
  const Index task = w_.tasks(joined(plan.batches, {down * across}), steps * kWorkOfPanelStep);
  const Expr& block = task.back();
  batch_ = without(task, std::ssize(plan.batches));
  first_row_ = w_.let("first_row", select(rows_outside, block / across, block % down) * block_rows);
  first_panel_ =
      w_.let("first_panel", select(rows_outside, block % across, block / down) * tile_.panels);
  rows_ = w_.let("rows", clamp(min(plan.m - first_row_, block_rows), 0, mc_));
  totals_ = w_.allocate("totals", plan.dtype, element_count(plan.matrices) * matrix_stride());
}

Expr ResultBlock::panel(int64_t in_tile) const {
  const bool fits = in_tile == 0 || (panel_count() % tile_.panels).is(0);
  return fits ? first_panel_ + in_tile : min(first_panel_ + in_tile, panel_count() - 1);
}

// The gap between matrices keeps them out of each other's cache sets.
int64_t ResultBlock::matrix_stride() const { return mc_ * tile_.nr() + kPanelWidth; }

Expr ResultBlock::total(const Expr& matrix, const Expr& row, const Expr& column) const {
  return totals_[matrix * matrix_stride() + row * tile_.nr() + column];
}

void ResultBlock::clear(const Expr& matrix) const {
  w_.vector_loop(rows_ * tile_.nr(), kPanelWidth, [&](const Expr& first, const Expr& lane) {
    w_.store(total(matrix, 0, first + lane), cast(plan_.dtype, 0));
  });
}

void ResultBlock::for_panels(const Writer::LoopBody& body) const {
  w_.loop("panel", min(panel_count() - first_panel_, tile_.panels),
          [&](const Expr& p) { body(p * kPanelWidth); });
}

void ResultBlock::for_columns(const Expr& panel_start,
                              const std::function<void(const Expr&, const Expr&)>& body) const {
  const Expr first = first_panel_ * kPanelWidth + panel_start, rest = plan_.n % kPanelWidth;
  const auto vector = [&](const Expr& count) {
    w_.vector(count, kPanelWidth, [&](const Expr& lane) { body(lane, first + lane); });
  };
  w_.branch(
      rest.is(0) || first + kPanelWidth <= plan_.n, [&] { vector(kPanelWidth); },
      [&] { vector(rest); });
}

RowEpilogue ResultBlock::plain_epilogue(const Epilogue& epilogue) const {
  const auto accesses = [this, &epilogue](const Expr& row, const Expr& column) {
    return epilogue.accesses(joined(batch_, {row, column}));
  };
  const auto write = [this, &epilogue](const Expr& first, const Expr& count) {
    for_panels([&](const Expr& start) {
      for_columns(start, [&](const Expr& lane, const Expr& column) {
        w_.loop("row", count, [&](const Expr& row) {
          epilogue(joined(batch_, {first_row_ + first + row, column}),
                   total(0, first + row, start + lane));
        });
      });
    });
  };
  return {accesses, write};
}

}  // namespace flambeau
