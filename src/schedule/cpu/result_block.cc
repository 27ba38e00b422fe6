#include "schedule/cpu/result_block.h"

#include "expr/polynomial.h"
#include "expr/traverse.h"

namespace flambeau {
namespace {

/// From this many threads on, uneven loads cost more than small tasks do.
constexpr int64_t kManyThreads = 8;

/// The work for one batch. The 16 multiply-adds of a panel's step take as long as 4 plain
/// operations.
Expr work_of(const ResultBlock::Plan& plan) {
  return element_count(plan.matrices) * plan.m * plan.k * ceil_div(plan.n, kPanelWidth) * 4;
}

/// The rows in one block: whole tiles, divided as evenly as possible. `others` is the number of
/// blocks along the other axes. If that is too few for the threads, the rows are cut finer.
Expr rows_per_block(const Expr& rows, const Expr& others, int64_t most_tiles, const Tile& tile,
                    Knobs& knobs) {
  // Each block fetches its panels of B anew, which pays only over a few tiles. With many threads,
  // waiting for the last task costs more, so blocks may be smaller: one tile, if a thread would
  // otherwise have none.
  constexpr int64_t kFewestTiles = 3, kFewestTilesForMany = 2;
  // The knob is the number of tasks for two threads. With several tasks each, work stealing evens
  // out the threads' loads.
  const Expr tasks = knobs.choose("tasks", 8, {2, 4, 8, 16, 32}) / 2 * max(thread_count(), 2);
  const Expr tiles = max(ceil_div(rows, tile.mr), 1);
  if (tiles.is(1)) return tile.mr;
  // An odd count of other blocks leaves one of two threads idle at the end, so it is rounded down.
  const Expr wanted = max(ceil_div(tasks, max(others, 2) / 2 * 2), 1);
  const Expr for_few =
      ceil_div(tiles, max(ceil_div(tiles, most_tiles), min(wanted, tiles / kFewestTiles)));
  const Expr fewest = clamp(tiles * others / thread_count(), 1, kFewestTilesForMany);
  const Expr for_many = min(max(tiles / wanted, fewest), most_tiles);
  return select(thread_count() < kManyThreads, for_few, for_many) * tile.mr;
}

}  // namespace

/// The blocks of one batch, for one shape of tile.
struct ResultBlock::Grid {
  Grid(const Plan& plan, const Tiling& tiling, int64_t most_panels = INT64_MAX)
      : tile(plan.own_tile ? *plan.own_tile
                           : Tile::fitting(tiling, plan.dtype, plan.m, plan.n,
                                           {plan.dot, most_panels, plan.width})),
        band{0, plan.m},
        width(std::max(plan.width, tile.nr())),
        across(ceil_div(ceil_div(plan.n, kPanelWidth), width / kPanelWidth)) {
    Knobs& knobs = tiling.knobs;
    const int64_t mc =
        knobs.choose("rows", plan.mc, {plan.mc / 4, plan.mc / 2, plan.mc, plan.mc * 2});
    const int64_t most_tiles = constant(ceil_div(mc, tile.mr));
    most_rows = std::clamp<int64_t>(ceil_div(plan.m, tile.mr)->range.hi, 1, most_tiles) * tile.mr;
    rows = rows_per_block(plan.m, across * element_count(plan.batches), most_tiles, tile, knobs);
    down = ceil_div(band.count, rows);
    // Neighbouring tasks read the same part of the larger operand, which then comes from memory
    // once.
    const int64_t outside = knobs.choose("rows_outside", -1, {0, 1});
    rows_outside = outside < 0 ? plan.m >= plan.n : Expr(outside == 1);
  }

  Tile tile;
  Range band;  ///< All the rows, or those of one group.
  int64_t width;
  Expr across, down;  ///< The counts of blocks.
  Expr rows;          ///< In each block.
  int64_t most_rows;
  Expr rows_outside;
};

/// A method, and how it is cut into tasks.
struct ResultBlock::Choice {
  Method method;
  Grid grid;

  /// For each batch. A task takes all the rows of a group, so an empty group's weights are never
  /// read.
  Expr tasks() const { return method.plan.group ? grid.across : grid.down * grid.across; }

  void write(Writer& w, const Index& task) const {
    const auto& [plan, body] = method;
    if (!plan.group) return ResultBlock(w, plan, grid, task).for_tiles_across(body);
    const Range rows = plan.group(task);
    Grid own = grid;
    own.band = {w.let("first", rows.first), w.let("count", rows.count)};
    own.rows = own.most_rows;
    own.rows_outside = true;
    w.loop("down", ceil_div(own.band.count, own.rows), [&](const Expr& down) {
      const Index block = with(task, std::ssize(task) - 1, down * own.across + task.back());
      ResultBlock(w, method.plan, own, block).for_tiles_across(method.body);
    });
  }
};

void ResultBlock::for_each(const Tiling& tiling, const Plan& plan, const Body& body) {
  // With very few rows the time goes to fetching B, so the threads should divide its columns.
  constexpr int64_t kFewRows = 16, kFewColumns = 2 * kManyThreads * kPanelWidth;
  const int64_t narrow_panels = proved(plan.m <= kFewRows && plan.n <= kFewColumns) ? 1 : 2;
  // With fewer tiles for each thread, it is noticeable that some threads get one more than others.
  constexpr int64_t kFewestTilesForThread = 3;
  const Grid usual(plan, tiling);
  const bool has_choice = plan.may_narrow && usual.tile.panels > narrow_panels;
  const Grid narrow = has_choice ? Grid(plan, tiling, narrow_panels) : usual;
  const Expr batches = element_count(plan.batches);
  const Expr tiles = batches * usual.across * ceil_div(plan.m, usual.tile.mr);
  const Expr narrows =
      has_choice ? thread_count() >= kManyThreads && tiles < kFewestTilesForThread * thread_count()
                 : Expr(false);
  for_either(tiling.w, narrows, {{plan, body}, narrow}, {{plan, body}, usual});
}

void ResultBlock::for_each(const Tiling& tiling, const Expr& takes_first, const Method& first,
                           const Method& second) {
  for_either(tiling.w, takes_first, {first, Grid(first.plan, tiling)},
             {second, Grid(second.plan, tiling)});
}

void ResultBlock::for_either(Writer& w, const Expr& takes_first, const Choice& first,
                             const Choice& second) {
  const Plan& plan = second.method.plan;
  const Index task =
      w.tasks(joined(plan.batches, {select(takes_first, first.tasks(), second.tasks())}),
              (plan.group ? 1 : element_count(plan.batches)) * work_of(plan));
  w.branch(takes_first, [&] { first.write(w, task); }, [&] { second.write(w, task); });
}

ResultBlock::ResultBlock(Writer& w, const Plan& plan, const Grid& grid, const Index& task)
    : w_(w),
      plan_(plan),
      tile_(grid.tile),
      mc_(grid.most_rows),
      width_(grid.width),
      held_rows_(plan.own_tile ? tile_.mr : mc_),
      held_columns_(plan.own_tile ? tile_.nr() : width_),
      batch_(without(task, std::ssize(plan.batches))),

      // If the first row is a multiple of MR, only the last block has a partial tile.
      remainder_hint_((grid.band.first % tile_.mr).is(0) ? plan.m : grid.band.count) {
  const Expr& block = task.back();
  first_row_ = w_.let("first_row", grid.band.first + select(grid.rows_outside, block / grid.across,
                                                            block % grid.down) *
                                                         grid.rows);
  first_panel_ =
      w_.let("first_panel", select(grid.rows_outside, block % grid.across, block / grid.down) *
                                (width_ / kPanelWidth));
  rows_ =
      w_.let("rows", clamp(min(grid.band.first + grid.band.count - first_row_, grid.rows), 0, mc_));
  totals_ = w_.allocate("totals", plan.dtype, element_count(plan.matrices) * matrix_stride());
}

void ResultBlock::for_tiles_across(const Body& body) {
  const Expr first_panel = first_panel_, most = width_ / tile_.nr();
  const Expr left = ceil_div(panel_count() - first_panel, tile_.panels);
  w_.loop("across", most.is(1) || (plan_.n % width_).is(0) ? most : min(left, most),
          [&](const Expr& t) {
            first_panel_ = first_panel + t * tile_.panels;
            first_column_ = t * tile_.nr();
            body(*this);
          });
}

Expr ResultBlock::panel(const Expr& in_tile) const {
  const bool fits = in_tile.is(0) || (panel_count() % tile_.panels).is(0);
  return fits ? first_panel_ + in_tile : min(first_panel_ + in_tile, panel_count() - 1);
}

// The gap between matrices keeps them out of each other's cache sets.
int64_t ResultBlock::matrix_stride() const { return held_rows_ * held_columns_ + kPanelWidth; }

Expr ResultBlock::total(const Expr& matrix, const Expr& row, const Expr& column) const {
  return totals_[matrix * matrix_stride() + row * held_columns_ + first_held_column() + column];
}

void ResultBlock::clear(const Expr& matrix, const Expr& first_row, const Expr& count) const {
  w_.loop("row", count, [&](const Expr& row) {
    w_.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
      for (const int64_t p : sequence(0, tile_.panels)) {
        w_.store(total(matrix, first_row + row, p * kPanelWidth + lane), cast(plan_.dtype, 0));
      }
    });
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
    return epilogue.accesses(in_result(row, column));
  };
  const auto write = [this, &epilogue](const Expr& first, const Expr& count) {
    const Range tile{first, count}, held = plan_.own_tile ? tile : Range{0, rows_};
    const Finished finished = [&](const Expr& row, const Expr& column) -> Epilogue::Element {
      return {in_result(first_row_ + row, first_panel_ * kPanelWidth + column),
              total(0, row - held.first, column)};
    };
    if (epilogue.block() != 0) {
      const Expr is_complete = eq(first_held_column() + tile_.nr(), held_columns_) ||
                               first_panel_ + tile_.panels >= panel_count();
      w_.branch(is_complete, [&] { write_blocks(epilogue, finished, tile); });
    } else if (runs_down_columns(epilogue)) {
      w_.branch(eq(first + count, held.first + held.count),
                [&] { write_transposed(epilogue, finished, held); });
    } else if (plan_.own_tile) {
      write_rows(epilogue, finished, tile);
    } else {
      write_columns(epilogue, finished, tile);
    }
  };
  return {accesses, write};
}

Expr ResultBlock::columns() const {
  return (plan_.n % tile_.nr()).is(0) ? tile_.nr()
                                      : min(plan_.n - first_panel_ * kPanelWidth, tile_.nr());
}

void ResultBlock::write_rows(const Epilogue& epilogue, const Finished& finished,
                             const Range& rows) const {
  w_.loop("row", rows.count, [&](const Expr& row) {
    w_.vector_loop(columns(), 2 * kPanelWidth, [&](const Expr& column) {
      const auto [at, sum] = finished(rows.first + row, column);
      epilogue(at, sum);
    });
  });
}

void ResultBlock::write_columns(const Epilogue& epilogue, const Finished& finished,
                                const Range& rows) const {
  for_panels([&](const Expr& start) {
    for_columns(start, [&](const Expr& lane, const Expr& /*column*/) {
      w_.loop("row", rows.count, [&](const Expr& row) {
        const auto [at, sum] = finished(rows.first + row, start + lane);
        epilogue(at, sum);
      });
    });
  });
}

bool ResultBlock::runs_down_columns(const Epilogue& epilogue) const {
  const Expr row = counter("row", plan_.m), column = counter("column", plan_.n);
  const Expr offset = epilogue.accesses(in_result(row, column))[0].arg(1);
  // With a very short K, the stores take most of the time, and should overlap with the products.
  return guess(min(plan_.m, plan_.k)) >= kPanelWidth && stride_along(offset, row) == Expr(1) &&
         stride_along(offset, column) != Expr(1);
}

void ResultBlock::write_transposed(const Epilogue& epilogue, const Finished& finished,
                                   const Range& rows) const {
  w_.loop("column", columns(), [&](const Expr& column) {
    w_.vector_loop(rows.count, kPanelWidth, [&](const Expr& row) {
      const auto [at, sum] = finished(rows.first + row, column);
      epilogue(at, sum);
    });
  });
}

// The totals hold one quantised block of each row, or several.
void ResultBlock::write_blocks(const Epilogue& epilogue, const Finished& finished,
                               const Range& rows) const {
  const Expr blocks = held_columns_ <= epilogue.block() ? 1 : ceil_div(columns(), epilogue.block());
  w_.loops({rows.count, blocks}, [&](const Index& i) {
    const Expr first = i[1] * epilogue.block() - first_held_column();
    epilogue.write_block(
        [&](const Expr& place) { return finished(rows.first + i[0], first + place); });
  });
}

}  // namespace flambeau
