// The depth is taken a part at a time, so that those panels stay in cache while the rows stream
// past.
#include "schedule/cpu/block.h"

#include <bit>

#include "expr/polynomial.h"
#include "expr/traverse.h"
#include "schedule/cpu/axes.h"

namespace flambeau {
namespace {

/// The same on every processor, since it sets the order of the sums.
constexpr int64_t kDepthBlock = 128;

/// Splits one of the depth's loops, so that the loops inside the split make a block.
class DepthBlocks {
 public:
  explicit DepthBlocks(Shape extents)
      : extents_(std::move(extents)), split_(std::ssize(extents_) - 1) {
    while (split_ > 0 && proved(element_count(part(extents_, split_)) <= kDepthBlock)) --split_;
    step_ = kDepthBlock / estimate(element_count(part(extents_, split_ + 1)));
    if (const auto length = extents_[split_].as_int()) {
      const int64_t unit = split_ + 1 == std::ssize(extents_) ? kUnrolledSteps : 1;
      step_ = estimate(ceil_div(*length, ceil_div(*length, step_) * unit)) * unit;
    }
  }

  Shape outer() const {
    return joined(part(extents_, 0, split_), {ceil_div(extents_[split_], step_)});
  }
  Shape inner(const Index& block) const {
    return joined({min(extents_[split_] - block.back() * step_, step_)},
                  part(extents_, split_ + 1));
  }
  Index position(const Index& block, const Index& k) const {
    return joined(part(block, 0, split_), with(k, 0, block.back() * step_ + k[0]));
  }

 private:
  Shape extents_;
  int64_t split_, step_ = 1;
};

/// Blocks of whole tiles, as even as they can be. Where `others`, the blocks across the other axes,
/// are too few to share among threads, the rows are cut finer.
Expr rows_per_block(const Expr& rows, const Expr& others, int64_t most_tiles, const Tile& tile,
                    Knobs& knobs) {
  constexpr int64_t kFewestTiles = 3;
  const int64_t tasks = knobs.choose("tasks", 8, {2, 4, 8, 16, 32});
  const Expr tiles = max(ceil_div(rows, tile.rows), 1);
  const Expr wanted = min(ceil_div(tasks, max(others, 2) / 2 * 2), tiles / kFewestTiles);
  return ceil_div(tiles, max(ceil_div(tiles, most_tiles), wanted)) * tile.rows;
}

}  // namespace

BlockProduct::BlockProduct(const Tiling& tiling, const Plan& plan)
    : w_(tiling.w),
      knobs_(tiling.knobs),
      left_(tiling.in[0]),
      right_(tiling.in[1]),
      plan_(plan),
      tile_(Tile::fitting(tiling, plan.dtype, left_.size(-2), plan.columns)),
      matrices_(part(left_.shape(), plan.task_axes, left_.rank() - 2)) {
  const Expr& all_rows = left_.size(-2);
  const Shape batches = part(left_.shape(), 0, plan.task_axes);
  const Expr across = ceil_div(panel_count(), tile_.panels);
  const int64_t most = plan.most_rows;
  const int64_t most_tiles = estimate(
      ceil_div(knobs_.choose("rows", most, {most / 4, most / 2, most, most * 2}), tile_.rows));
  const Expr block_rows =
      rows_per_block(all_rows, across * element_count(batches), most_tiles, tile_, knobs_);
  most_rows_ = block_rows.as_int().value_or(most_tiles * tile_.rows);

  // Neighbouring tasks share their part of the larger operand, which is then read from memory once.
  const Expr down = ceil_div(all_rows, block_rows);
  const int64_t outside = knobs_.choose("rows_outside", -1, {0, 1});
  const Expr rows_outside = outside < 0 ? all_rows >= plan.columns : Expr(outside == 1);
  const Index task =
      w_.tasks(joined(batches, {down * across}), element_count(left_.shape()) * panel_count() * 4);
  const Expr& block = task.back();
  batch_ = part(task, 0, plan.task_axes);
  first_row_ = w_.let("first_row", select(rows_outside, block / across, block % down) * block_rows);
  first_panel_ =
      w_.let("first_panel", select(rows_outside, block % across, block / down) * tile_.panels);
  rows_ = w_.let("rows", clamp(min(all_rows - first_row_, block_rows), 0, most_rows_));
  totals_ = w_.allocate("totals", plan.dtype, element_count(matrices_) * matrix_stride());
}

// The gap between matrices keeps them out of each other's cache sets.
int64_t BlockProduct::matrix_stride() const { return most_rows_ * tile_.width() + kPanelWidth; }

Expr BlockProduct::total(const Expr& matrix, const Expr& row, const Expr& column) const {
  return totals_[matrix * matrix_stride() + row * tile_.width() + column];
}

/// A tile that overhangs the last panel computes that one again.
Expr BlockProduct::right_at(const Index& batch, const Expr& k, int64_t panel,
                            const Expr& lane) const {
  const bool fits = panel == 0 || (panel_count() % tile_.panels).is(0);
  const Expr number = first_panel_ + panel;
  return right_(joined(batch, {fits ? number : min(number, panel_count() - 1), k, lane}));
}

void BlockProduct::multiply(const Epilogue& epilogue) {
  w_.loops(matrices_, [&](const Index& i) {
    multiply_matrix(joined(batch_, i), flatten(i, matrices_), epilogue);
  });
}

void BlockProduct::multiply_matrix(const Index& batch, const Expr& matrix,
                                   const Epilogue& epilogue) {
  // The depth of a convolution comes apart here, into its window and its channels.
  const Expr row = counter("row", left_.size(-2)), k = counter("k", left_.size(-1));
  const Axes depth = straighten({{k}, {left_(joined(batch, {row, k})), k}});
  const DepthBlocks blocks(depth.extents());
  const Expr count = element_count(blocks.outer());
  if (!count.is(1)) {
    w_.vector_loop(rows_ * tile_.width(), kPanelWidth, [&](const Expr& first, const Expr& lane) {
      w_.store(total(matrix, 0, first + lane), cast(plan_.dtype, 0));
    });
  }
  // With a row or two, the weights go by in order at a steady rate, and the processor sees that.
  const bool fetches_weights =
      knobs_.choose("fetch_weights", proved(left_.size(-2) <= 2) ? 0 : 1, {0, 1}) == 1;
  const bool fetches_rows =
      epilogue.write &&
      knobs_.choose("fetch_rows", proved(left_.size(-2) <= 32) ? 0 : 1, {0, 1}) == 1;
  w_.loops(blocks.outer(), [&](const Index& block) {
    const Shape inner = blocks.inner(block);
    const auto at = [&](const Index& i) { return depth.at(blocks.position(block, i)); };
    const DepthPart part{at(Index(inner.size()))[1], element_count(inner)};
    const Expr is_last = eq(flatten(block, blocks.outer()), count - 1);
    const auto period = static_cast<int64_t>(
        std::bit_floor<uint64_t>(std::max(estimate(part.length, 0) / tile_.rows, kUnrolledSteps)));
    const TileProduct product{
        .dtype = plan_.dtype,
        .rows = rows_,
        .rows_like = left_.size(-2),
        .depth = inner,
        .left = [&](const Expr& r,
                    const Index& i) { return substitute(at(i)[0], {{row, first_row_ + r}}); },
        .right = [&](const Index& i, int64_t panel,
                     const Expr& lane) { return right_at(batch, at(i)[1], panel, lane); },
        .finish =
            [&](const Expr& r, const Expr& column, const Expr& sum) {
              const Expr element = total(matrix, r, column);
              w_.store(element, count.is(1) ? sum : element + sum);
            },
        .beside =
            [&](const Expr& first, const Index& i, int64_t steps) {
              const Expr step = at(i)[1] - part.start;
              if (fetches_weights) prefetch_weights(batch, part, first / tile_.rows, step, steps);
              if (!fetches_rows || steps == 1) return;
              w_.branch(is_last, [&] {
                w_.branch(step % period < steps,
                          [&] { prefetch_row(epilogue, first + step / period); });
              });
            },
        .after =
            [&](const Expr& first, const Expr& rows) {
              if (epilogue.write) w_.branch(is_last, [&] { epilogue.write(first, rows); });
            },
    };
    write_tiles(w_, tile_, product);
  });
  if (!epilogue.write) return;
  w_.branch(eq(count, 0), [&] { epilogue.write(0, rows_); });
}

/// Weights come from main memory. The tiles of one part of the depth share the fetching of the
/// next, so that it arrives at an even pace.
void BlockProduct::prefetch_weights(const Index& batch, const DepthPart& part, const Expr& tile,
                                    const Expr& step, int64_t steps) {
  const Expr pace = ceil_div(kPanelWidth, max(ceil_div(rows_, tile_.rows), 1));
  const Expr &depth = left_.size(-1),
             panels_to_next = matrices_.empty() ? tile_.panels : panel_count();
  const Expr other_panels =
      select(part.start + part.length < depth, 0, (panels_to_next - 1) * depth * kPanelWidth);
  const auto prefetch = [&](const Ints& which) {
    for (const int64_t panel : sequence(0, tile_.panels)) {
      const Expr here = right_at(batch, part.start, panel, 0);
      if (here.kind() != Kind::Load) continue;
      const Expr next = here.arg(1) + part.length * kPanelWidth + other_panels;
      for (const int64_t i : which) {
        w_.prefetch(Array{here.arg(0)}[next + (tile * part.length + step + i) * pace]);
      }
    }
  };
  prefetch({0});
  if (steps == 1) return;
  // Unless the tiles are few, the other steps would ask for the same line again.
  const Expr few = (steps - 1) * tile_.rows;
  w_.branch(!proved(left_.size(-2) > 4 * few) && rows_ <= few,
            [&] { prefetch(sequence(1, steps)); });
}

/// The rows of a block lie far apart, in an order that the processor does not foresee.
void BlockProduct::prefetch_row(const Epilogue& epilogue, const Expr& row) {
  const Expr r = counter("row", left_.size(-2)), c = counter("column", plan_.columns);
  for (const Expr& element : epilogue.accesses(r, c)) {
    const Expr& offset = element.arg(1);
    const std::optional<Expr> stride = stride_along(offset, r);
    if (!stride || stride->is(0) || stride_along(offset, c) != Expr(1) ||
        !nodes_of(offset, Kind::Load).empty() ||
        !w_.can_evaluate(substitute(offset, {r, c}, {0, 0}))) {
      continue;
    }
    for (const int64_t panel : sequence(0, tile_.panels)) {
      w_.prefetch(
          substitute(element, {r, c}, {first_row_ + row, (first_panel_ + panel) * kPanelWidth}));
    }
  }
}

void BlockProduct::for_panels(const Writer::LoopBody& body) {
  w_.loop("panel", min(panel_count() - first_panel_, tile_.panels),
          [&](const Expr& p) { body(p * kPanelWidth); });
}

void BlockProduct::for_columns(const Expr& panel_start,
                               const std::function<void(const Expr&, const Expr&)>& body) {
  const Expr first = first_panel_ * kPanelWidth + panel_start, rest = plan_.columns % kPanelWidth;
  const auto vector = [&](const Expr& count) {
    w_.vector(count, kPanelWidth, [&](const Expr& lane) { body(lane, first + lane); });
  };
  w_.branch(
      rest.is(0) || first + kPanelWidth <= plan_.columns, [&] { vector(kPanelWidth); },
      [&] { vector(rest); });
}

}  // namespace flambeau
