// A task multiplies one block of rows by one tile's width of panels. It goes through the depth a
// block at a time, so that those panels stay in the first-level cache while the rows stream past.
#include "expr/traverse.h"
#include "schedule/cpu/axes.h"
#include "schedule/cpu/generators.h"
#include "schedule/cpu/tile.h"

namespace flambeau {
namespace {

/// The same on every processor, since it sets the order of the sums.
constexpr int64_t kDepthBlock = 256;
constexpr int64_t kMostBlockRows = 216;

/// Splits one of the depth's loops, so that the loops inside the split make a block.
class DepthBlocks {
 public:
  explicit DepthBlocks(Shape extents)
      : extents_(std::move(extents)), split_(std::ssize(extents_) - 1) {
    while (split_ > 0 && proved(element_count(part(extents_, split_)) <= kDepthBlock)) --split_;
    step_ = kDepthBlock / estimate(element_count(part(extents_, split_ + 1)));
    if (const auto length = extents_[split_].as_int())
      step_ = estimate(ceil_div(*length, ceil_div(*length, step_)));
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

class ContractionWriter {
 public:
  ContractionWriter(Writer& w, const PackedMatmul& op, const Tensors& in, const Target& target)
      : w_(w),
        left_(in[0]),
        right_(in[1]),
        columns_(op.columns),
        dtype_(widened(left_.dtype())),
        tile_(Tile::fitting(target, dtype_, columns_)) {}

  void write(const Sink& sink) {
    const Expr& all_rows = left_.size(-2);
    const int64_t block_rows = rows_per_block(all_rows);
    const int64_t batch_rank = left_.rank() - 2;
    const Shape tasks =
        joined(part(left_.shape(), 0, batch_rank),
               {ceil_div(all_rows, block_rows), ceil_div(panel_count(), tile_.panels)});
    const Index task = w_.tasks(tasks, element_count(left_.shape()) * panel_count() * 4);
    batch_ = part(task, 0, batch_rank);
    first_row_ = task[batch_rank] * block_rows;
    rows_ = w_.let("rows", clamp(all_rows - first_row_, 0, block_rows));
    first_panel_ = task.back() * tile_.panels;
    totals_ = w_.allocate("totals", dtype_, block_rows * tile_.width());
    multiply();
    w_.loop("row", rows_, [&](const Expr& row) { finish_row(row, sink); });
  }

 private:
  const Expr& panel_count() const { return right_.size(-3); }
  Expr total(const Expr& row, const Expr& column) const {
    return totals_[row * tile_.width() + column];
  }

  /// Whole tiles, and as even as the blocks can be.
  int64_t rows_per_block(const Expr& all_rows) const {
    const Expr rows =
        all_rows.as_int() ? ceil_div(all_rows, ceil_div(all_rows, kMostBlockRows)) : kMostBlockRows;
    return estimate(ceil_div(rows, tile_.rows)) * tile_.rows;
  }

  /// A tile that overhangs the last panel computes that one again.
  Expr right_at(const Expr& k, int64_t panel, const Expr& lane) const {
    return right_(joined(batch_, {min(first_panel_ + panel, panel_count() - 1), k, lane}));
  }

  void multiply() {
    // The depth of a convolution comes apart here, into its window and its channels.
    const Expr row = counter("row", left_.size(-2)), k = counter("k", left_.size(-1));
    const Axes depth = straighten({{k}, {left_(joined(batch_, {row, k})), k}});
    const DepthBlocks blocks(depth.extents());
    const bool one_block = element_count(blocks.outer()).is(1);
    if (!one_block) {
      w_.vector_loop(rows_ * tile_.width(), kPanelWidth, [&](const Expr& first, const Expr& lane) {
        w_.store(totals_[first + lane], cast(dtype_, 0));
      });
    }
    w_.loops(blocks.outer(), [&](const Index& block) {
      const Shape inner = blocks.inner(block);
      const auto at = [&](const Index& i) { return depth.at(blocks.position(block, i)); };
      const Expr start = at(Index(inner.size()))[1];
      write_tiles(
          w_, tile_,
          {
              .dtype = dtype_,
              .rows = rows_,
              .rows_like = left_.size(-2),
              .depth = inner,
              .left = [&](const Expr& r,
                          const Index& i) { return substitute(at(i)[0], {{row, first_row_ + r}}); },
              .right = [&](const Index& i, int64_t panel,
                           const Expr& lane) { return right_at(at(i)[1], panel, lane); },
              .finish =
                  [&](const Expr& r, const Expr& column, const Expr& sum) {
                    w_.store(total(r, column), one_block ? sum : total(r, column) + sum);
                  },
              .beside =
                  [&](const Expr& first, const Index& i) {
                    prefetch_next(start, element_count(inner), first / tile_.rows,
                                  at(i)[1] - start);
                  },
          });
    });
  }

  /// Weights come from main memory. The tiles of one block share the fetching of the next, so that
  /// it arrives at an even pace.
  void prefetch_next(const Expr& start, const Expr& length, const Expr& tile, const Expr& step) {
    const Expr pace = ceil_div(kPanelWidth, max(ceil_div(rows_, tile_.rows), 1));
    const Expr& depth = left_.size(-1);
    const Expr other_panels =
        select(start + length < depth, 0, (tile_.panels - 1) * depth * kPanelWidth);
    for (const int64_t panel : sequence(0, tile_.panels)) {
      const Expr here = right_at(start, panel, 0);
      if (here.kind() != Kind::Load) continue;
      const Expr next = here.arg(1) + length * kPanelWidth + other_panels;
      w_.prefetch(Array{here.arg(0)}[next + (tile * length + step) * pace]);
    }
  }

  void finish_row(const Expr& row, const Sink& sink) {
    w_.loop("panel", min(panel_count() - first_panel_, tile_.panels), [&](const Expr& p) {
      const auto store = [&](const Expr& count) {
        w_.vector(count, kPanelWidth, [&](const Expr& lane) {
          const Expr column = (first_panel_ + p) * kPanelWidth + lane;
          sink(joined(batch_, {first_row_ + row, column}), total(row, p * kPanelWidth + lane));
        });
      };
      const Expr rest = columns_ % kPanelWidth;
      w_.branch(
          rest.is(0) || first_panel_ + p < columns_ / kPanelWidth, [&] { store(kPanelWidth); },
          [&] { store(rest); });
    });
  }

  Writer& w_;
  Tensor left_, right_;
  Expr columns_;
  DType dtype_;
  Tile tile_;

  // Of the running task.
  Index batch_;
  Expr first_row_, rows_, first_panel_;
  Array totals_;
};

}  // namespace

void write_contraction(Writer& w, const PackedMatmul& op, const Tensors& in, const Sink& sink,
                       const Target& target) {
  ContractionWriter(w, op, in, target).write(sink);
}

}  // namespace flambeau
