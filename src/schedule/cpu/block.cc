// The depth is taken a part at a time, so that those panels stay in cache while the rows stream
// past.
#include "schedule/cpu/block.h"

#include "expr/traverse.h"
#include "schedule/cpu/axes.h"

namespace flambeau {
namespace {

/// The same on every processor, since it sets the order of the sums.
constexpr int64_t kDepthBlock = 256;

/// Splits one of the depth's loops, so that the loops inside the split make a block.
class DepthBlocks {
 public:
  explicit DepthBlocks(Shape extents)
      : extents_(std::move(extents)), split_(std::ssize(extents_) - 1) {
    while (split_ > 0 && proved(element_count(part(extents_, split_)) <= kDepthBlock)) --split_;
    step_ = kDepthBlock / estimate(element_count(part(extents_, split_ + 1)));
    if (const auto length = extents_[split_].as_int()) {
      step_ = estimate(ceil_div(*length, ceil_div(*length, step_)));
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

/// Whole tiles, and as even as the blocks can be.
int64_t rows_per_block(const Expr& all_rows, int64_t most, const Tile& tile) {
  const Expr rows = all_rows.as_int() ? ceil_div(all_rows, ceil_div(all_rows, most)) : most;
  return estimate(ceil_div(rows, tile.rows)) * tile.rows;
}

}  // namespace

BlockProduct::BlockProduct(Writer& w, const Tensors& in, const Expr& columns, const Target& target,
                           int64_t most_rows, int64_t task_axes)
    : w_(w),
      left_(in[0]),
      right_(in[1]),
      columns_(columns),
      dtype_(widened(left_.dtype())),
      tile_(Tile::fitting(target, dtype_, columns)),
      matrices_(part(left_.shape(), task_axes, left_.rank() - 2)),
      block_rows_(rows_per_block(left_.size(-2), most_rows, tile_)) {
  const Expr& all_rows = left_.size(-2);
  // Neighbouring tasks share their part of the larger operand, which is then read from memory once.
  const bool rows_outside = estimate(all_rows) >= estimate(columns);
  Shape blocks{ceil_div(all_rows, block_rows_), ceil_div(panel_count(), tile_.panels)};
  if (!rows_outside) std::swap(blocks[0], blocks[1]);
  const Index task = w_.tasks(joined(part(left_.shape(), 0, task_axes), blocks),
                              element_count(left_.shape()) * panel_count() * 4);
  batch_ = part(task, 0, task_axes);
  first_row_ = task[task_axes + (rows_outside ? 0 : 1)] * block_rows_;
  first_panel_ = task[task_axes + (rows_outside ? 1 : 0)] * tile_.panels;
  rows_ = w_.let("rows", clamp(all_rows - first_row_, 0, block_rows_));
  totals_ = w_.allocate("totals", dtype_,
                        element_count(matrices_) * (block_rows_ * tile_.width() + kPanelWidth));
}

// The gap between matrices keeps them out of each other's cache sets.
Expr BlockProduct::total(const Expr& matrix, const Expr& row, const Expr& column) const {
  return totals_[matrix * (block_rows_ * tile_.width() + kPanelWidth) + row * tile_.width() +
                 column];
}

/// A tile that overhangs the last panel computes that one again.
Expr BlockProduct::right_at(const Index& batch, const Expr& k, int64_t panel,
                            const Expr& lane) const {
  return right_(joined(batch, {min(first_panel_ + panel, panel_count() - 1), k, lane}));
}

void BlockProduct::multiply() {
  w_.loops(matrices_,
           [&](const Index& i) { multiply_matrix(joined(batch_, i), flatten(i, matrices_)); });
}

void BlockProduct::multiply_matrix(const Index& batch, const Expr& matrix) {
  // The depth of a convolution comes apart here, into its window and its channels.
  const Expr row = counter("row", left_.size(-2)), k = counter("k", left_.size(-1));
  const Axes depth = straighten({{k}, {left_(joined(batch, {row, k})), k}});
  const DepthBlocks blocks(depth.extents());
  const bool one_block = element_count(blocks.outer()).is(1);
  if (!one_block) {
    w_.vector_loop(rows_ * tile_.width(), kPanelWidth, [&](const Expr& first, const Expr& lane) {
      w_.store(total(matrix, 0, first + lane), cast(dtype_, 0));
    });
  }
  w_.loops(blocks.outer(), [&](const Index& block) {
    const Shape inner = blocks.inner(block);
    const auto at = [&](const Index& i) { return depth.at(blocks.position(block, i)); };
    const Expr start = at(Index(inner.size()))[1];
    const TileProduct product{
        .dtype = dtype_,
        .rows = rows_,
        .rows_like = left_.size(-2),
        .depth = inner,
        .left = [&](const Expr& r,
                    const Index& i) { return substitute(at(i)[0], {{row, first_row_ + r}}); },
        .right = [&](const Index& i, int64_t panel,
                     const Expr& lane) { return right_at(batch, at(i)[1], panel, lane); },
        .finish =
            [&](const Expr& r, const Expr& column, const Expr& sum) {
              w_.store(total(matrix, r, column), one_block ? sum : total(matrix, r, column) + sum);
            },
        .beside =
            [&](const Expr& first, const Index& i) {
              prefetch_next(batch, start, element_count(inner), first / tile_.rows,
                            at(i)[1] - start);
            },
    };
    write_tiles(w_, tile_, product);
  });
}

/// Weights come from main memory. The tiles of one part of the depth share the fetching of the
/// next, so that it arrives at an even pace.
void BlockProduct::prefetch_next(const Index& batch, const Expr& start, const Expr& length,
                                 const Expr& tile, const Expr& step) {
  const Expr pace = ceil_div(kPanelWidth, max(ceil_div(rows_, tile_.rows), 1));
  const Expr &depth = left_.size(-1),
             panels_to_next = matrices_.empty() ? tile_.panels : panel_count();
  const Expr other_panels =
      select(start + length < depth, 0, (panels_to_next - 1) * depth * kPanelWidth);
  for (const int64_t panel : sequence(0, tile_.panels)) {
    const Expr here = right_at(batch, start, panel, 0);
    if (here.kind() != Kind::Load) continue;
    const Expr next = here.arg(1) + length * kPanelWidth + other_panels;
    w_.prefetch(Array{here.arg(0)}[next + (tile * length + step) * pace]);
  }
}

void BlockProduct::for_panels(const Writer::LoopBody& body) {
  w_.loop("panel", min(panel_count() - first_panel_, tile_.panels),
          [&](const Expr& p) { body(p * kPanelWidth); });
}

void BlockProduct::for_columns(const Expr& panel_start,
                               const std::function<void(const Expr&, const Expr&)>& body) {
  const Expr first = first_panel_ * kPanelWidth + panel_start, rest = columns_ % kPanelWidth;
  const auto vector = [&](const Expr& count) {
    w_.vector(count, kPanelWidth, [&](const Expr& lane) { body(lane, first + lane); });
  };
  w_.branch(
      rest.is(0) || first + kPanelWidth <= columns_, [&] { vector(kPanelWidth); },
      [&] { vector(rest); });
}

}  // namespace flambeau
