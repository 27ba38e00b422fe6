// The depth is taken a part at a time, so that those panels stay in the first-level cache while the
// rows stream past.
#include "schedule/cpu/gemm.h"

#include <bit>

#include "expr/polynomial.h"
#include "expr/traverse.h"
#include "schedule/axes.h"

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
    step_ = kDepthBlock / std::max<int64_t>(element_count(part(extents_, split_ + 1))->range.hi, 1);
    if (const auto length = extents_[split_].as_int()) {
      const int64_t unit = split_ + 1 == std::ssize(extents_) ? kUnrolledSteps : 1;
      step_ = constant(ceil_div(*length, ceil_div(*length, step_) * unit)) * unit;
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

/// With a row or two, the weights go by at a steady rate, and the processor foresees them. Few
/// weights for many rows are soon in cache.
bool needs_fetching(const ResultBlock::Plan& plan) {
  const Expr weights = element_count(plan.matrices) * plan.depth * plan.columns;
  return !proved(plan.rows <= 2 || (plan.rows >= 768 && weights <= 128 * 1024));
}

class PackedProduct {
 public:
  PackedProduct(const Tiling& tiling, const ResultBlock& block, const RowEpilogue& epilogue,
                const Index& matrix)
      : w_(tiling.w),
        block_(block),
        tile_(block.tile()),
        epilogue_(epilogue),
        right_(tiling.in[1]),
        batch_(joined(block.batch(), matrix)),
        matrix_(flatten(matrix, block.plan().matrices)),
        row_(counter("row", block.plan().rows)),
        fetches_weights_(tiling.knobs.choose("fetch_weights", needs_fetching(block.plan()) ? 1 : 0,
                                             {0, 1}) == 1),
        fetches_rows_(
            epilogue.write &&
            tiling.knobs.choose("fetch_rows", proved(row_.extent() <= 32) ? 0 : 1, {0, 1}) == 1) {
    // The depth of a convolution comes apart here, into its window and its channels.
    const Expr k = counter("k", block.plan().depth);
    depth_ = split_and_coalesce({{k}, {tiling.in[0](joined(batch_, {row_, k})), k}});
  }

  void write() {
    const DepthBlocks parts(depth_.extents());
    const Expr count = element_count(parts.outer());
    if (!count.is(1)) block_.clear(matrix_);
    w_.loops(parts.outer(), [&](const Index& part) { multiply(parts, part); });
    if (epilogue_.write) w_.branch(eq(count, 0), [&] { epilogue_.write(0, block_.rows()); });
  }

 private:
  /// The steps [start, start + length) of the depth.
  struct Span {
    Expr start, length;
  };

  Expr right_at(const Expr& k, int64_t panel, const Expr& lane) const {
    return right_(joined(batch_, {block_.panel(panel), k, lane}));
  }

  void multiply(const DepthBlocks& parts, const Index& part) {
    const Shape inner = parts.inner(part);
    const auto at = [&](const Index& i) { return depth_.at(parts.position(part, i)); };
    const Span span{at(Index(inner.size()))[1], element_count(inner)};
    const Expr count = element_count(parts.outer()),
               is_last = eq(flatten(part, parts.outer()), count - 1);
    const auto prefetch = [&](const Expr& first, const Index& i, int64_t steps) {
      const Expr step = at(i)[1] - span.start;
      if (fetches_weights_) prefetch_weights(span, first / tile_.rows, step, steps);
      if (!fetches_rows_ || steps == 1) return;
      const auto period = static_cast<int64_t>(
          std::bit_floor<uint64_t>(std::max(guess(span.length, 0) / tile_.rows, steps)));
      w_.branch(is_last && step % period < steps, [&] { prefetch_row(first + step / period); });
    };
    write_tiles(w_, tile_,
                {
                    .dtype = block_.plan().dtype,
                    .rows = block_.rows(),
                    .rows_like = row_.extent(),
                    .depth = inner,
                    .left =
                        [&](const Expr& r, const Index& i) {
                          return substitute(at(i)[0], {{row_, block_.first_row() + r}});
                        },
                    .right = [&](const Index& i, int64_t panel,
                                 const Expr& lane) { return right_at(at(i)[1], panel, lane); },
                    .finish =
                        [&](const Expr& r, const Expr& column, const Expr& sum) {
                          const Expr total = block_.total(matrix_, r, column);
                          w_.store(total, count.is(1) ? sum : total + sum);
                        },
                    .beside = prefetch,
                    .after =
                        [&](const Expr& first, const Expr& rows) {
                          if (epilogue_.write) {
                            w_.branch(is_last, [&] { epilogue_.write(first, rows); });
                          }
                        },
                    .in_pairs = widened(right_.dtype()) != block_.plan().dtype,
                });
  }

  /// Weights come from main memory. The tiles of one part of the depth share the fetching of the
  /// next, so that it arrives at an even pace.
  void prefetch_weights(const Span& span, const Expr& tile, const Expr& step, int64_t steps) {
    const Expr pace = ceil_div(kPanelWidth, max(ceil_div(block_.rows(), tile_.rows), 1));
    const Expr &depth = block_.plan().depth, panels_to_next = block_.plan().matrices.empty()
                                                                  ? tile_.panels
                                                                  : block_.panel_count();
    const Expr other_panels =
        select(span.start + span.length < depth, 0, (panels_to_next - 1) * depth * kPanelWidth);
    const auto prefetch = [&](const Ints& which) {
      for (const int64_t panel : sequence(0, tile_.panels)) {
        const Expr here = right_at(span.start, panel, 0);
        if (here.kind() != Kind::Load) continue;
        const Expr next = here.arg(1) + span.length * kPanelWidth + other_panels;
        for (const int64_t i : which) {
          w_.prefetch(Array{here.arg(0)}[next + (tile * span.length + step + i) * pace]);
        }
      }
    };
    prefetch({0});
    if (steps == 1) return;
    // Unless the tiles are few, the other steps would ask for the same line again.
    const Expr few = (steps - 1) * tile_.rows;
    w_.branch(!proved(row_.extent() > 4 * few) && block_.rows() <= few,
              [&] { prefetch(sequence(1, steps)); });
  }

  /// The epilogue's rows lie far apart, in an order that the processor does not foresee.
  void prefetch_row(const Expr& row) {
    const Expr column = counter("column", block_.plan().columns);
    for (const Expr& element : epilogue_.accesses(row_, column)) {
      const Expr& offset = element.arg(1);
      const std::optional<Expr> stride = stride_along(offset, row_);
      if (!stride || stride->is(0) || stride_along(offset, column) != Expr(1) ||
          !nodes_of(offset, Kind::Load).empty()) {
        continue;
      }
      for (const int64_t panel : sequence(0, tile_.panels)) {
        w_.prefetch(
            substitute(element, {row_, column},
                       {block_.first_row() + row, (block_.panel(0) + panel) * kPanelWidth}));
      }
    }
  }

  Writer& w_;
  const ResultBlock& block_;
  const Tile& tile_;
  const RowEpilogue& epilogue_;
  Tensor right_;
  Index batch_;
  Expr matrix_, row_;
  bool fetches_weights_, fetches_rows_;
  Axes depth_;  ///< Its expressions are the left operand's element, and the step.
};

}  // namespace

void multiply_packed(const Tiling& tiling, const ResultBlock& block, const RowEpilogue& epilogue) {
  tiling.w.loops(block.plan().matrices, [&](const Index& matrix) {
    PackedProduct(tiling, block, epilogue, matrix).write();
  });
}

}  // namespace flambeau
