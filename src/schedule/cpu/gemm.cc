// GEMM over packed weights, for one block of MC rows and NR columns.
//   for each KC of K              B's KC x NR panels stay in L1 while the rows of A stream past
//     for each MR rows            the microkernel, which adds to the block's totals
//       prefetch                  a share of the next KC of B, and what the epilogue will touch
//       epilogue                  after the last KC: bias, activation and residual, as fused
// A is never packed. For a convolution it is an implicit im2col: K comes apart into the loops over
// the window and the channels, so the microkernel divides nothing.
#include "schedule/cpu/gemm.h"

#include <bit>

#include "expr/polynomial.h"
#include "expr/traverse.h"
#include "schedule/axes.h"

namespace flambeau {
namespace {

/// KC, in steps. 128 x 48 floats take 24 KB, which leaves room in the smallest L1. It is the same
/// on every processor, since it sets the order of the sums.
constexpr int64_t kKc = 128;
/// With this few rows the weights go by at a steady rate, and the hardware prefetches them.
constexpr int64_t kMostStreamingRows = 2;
/// With this many rows, weights that fit in half of L2 are there for most of the blocks.
constexpr int64_t kFewestReusingRows = 768;
/// With this few rows, the epilogue touches too little memory to be worth a prefetch.
constexpr int64_t kMostUnfetchedRows = 32;

/// Splits one of the loops along K, so that the loops inside the split make at most KC steps.
class KBlocks {
 public:
  explicit KBlocks(Shape extents) : extents_(std::move(extents)), split_(std::ssize(extents_) - 1) {
    while (split_ > 0 && proved(element_count(part(extents_, split_)) <= kKc)) --split_;
    const int64_t inner_steps = element_count(part(extents_, split_ + 1))->range.hi;
    step_ = std::max<int64_t>(kKc / std::max<int64_t>(inner_steps, 1), 1);
    // A known length is cut evenly, and into whole rounds of the microkernel's loop.
    if (const int64_t length = extents_[split_].as_int().value_or(0); length > 0) {
      const int64_t unit = split_ + 1 == std::ssize(extents_) ? kUnrolledSteps : 1;
      step_ = constant(ceil_div(length, ceil_div(length, step_) * unit)) * unit;
    }
  }

  /// The loops over the blocks, and then those inside one.
  Shape outer() const {
    return joined(part(extents_, 0, split_), {ceil_div(extents_[split_], step_)});
  }
  Shape inner(const Index& block) const {
    return joined({min(extents_[split_] - block.back() * step_, step_)},
                  part(extents_, split_ + 1));
  }
  /// The index in the loops before the split.
  Index position(const Index& block, const Index& k) const {
    return joined(part(block, 0, split_), with(k, 0, block.back() * step_ + k[0]));
  }

 private:
  Shape extents_;
  int64_t split_;
  int64_t step_ = 1;
};

bool weights_need_prefetch(const ResultBlock::Plan& plan, const Target& target) {
  const Expr bytes = element_count(plan.matrices) * plan.k * plan.n * size_of(plan.dtype);
  const Expr stay_in_cache = plan.m >= kFewestReusingRows && bytes <= target.l2_bytes / 2;
  return !proved(plan.m <= kMostStreamingRows || stay_in_cache);
}

bool choose_flag(Knobs& knobs, const std::string& name, bool usual) {
  return knobs.choose(name, usual ? 1 : 0, {0, 1}) == 1;
}

class GemmWriter {
 public:
  GemmWriter(const Tiling& tiling, const Factors& factors, const ResultBlock& block,
             const RowEpilogue& epilogue, const Index& matrix)
      : w_(tiling.w),
        factors_(factors),
        block_(block),
        plan_(block.plan()),
        tile_(block.tile()),
        epilogue_(epilogue),
        batch_(joined(block.batch(), matrix)),
        matrix_(flatten(matrix, plan_.matrices)),
        row_(counter("row", plan_.m)),
        prefetches_weights_(choose_flag(tiling.knobs, "fetch_weights",
                                        weights_need_prefetch(plan_, tiling.target))),
        prefetches_rows_(epilogue.write && choose_flag(tiling.knobs, "fetch_rows",
                                                       !proved(plan_.m <= kMostUnfetchedRows))) {
    const Expr k = counter("k", plan_.k);
    k_loops_ = split_and_coalesce({{k}, {factors.left.step(joined(batch_, {row_, k})), k}});
  }

  void write() {
    const KBlocks blocks(k_loops_.extents());
    const Expr count = element_count(blocks.outer());
    if (!count.is(1)) block_.clear(matrix_);
    w_.loops(blocks.outer(), [&](const Index& which) { multiply(blocks, which); });
    if (epilogue_.write) w_.branch(eq(count, 0), [&] { epilogue_.write(0, block_.rows()); });
  }

 private:
  /// The expressions of `k_loops_`.
  enum KExpr : uint8_t { kElementOfA, kStep };

  /// The steps [start, start + length) of K.
  struct Span {
    Expr start, length;
  };

  Expr b_at(const Expr& k, int64_t panel, const Expr& lane) const {
    const Encoded& b = factors_.right;
    return b.step(joined(batch_, {b.line_in_panel(block_.panel(panel), lane), k}));
  }

  void multiply(const KBlocks& blocks, const Index& which) {
    const Shape inner = blocks.inner(which);
    const auto at = [&](const Index& i) { return k_loops_.at(blocks.position(which, i)); };
    const Span span{at(Index(inner.size()))[kStep], element_count(inner)};
    const Expr count = element_count(blocks.outer());
    const Expr is_last = eq(flatten(which, blocks.outer()), count - 1);
    const auto a = [&](const Expr& row, const Index& i) {
      return substitute(at(i)[kElementOfA], {{row_, block_.first_row() + row}});
    };
    const auto b = [&](const Index& i, int64_t panel, const Expr& lane) {
      return b_at(at(i)[kStep], panel, lane);
    };
    const auto store = [&](const Expr& row, const Expr& column, const Expr& sum) {
      const Expr total = block_.total(matrix_, row, column);
      w_.store(total, count.is(1) ? sum : total + sum);
    };
    const auto prefetch = [&](const Expr& first_row, const Index& i, int64_t steps) {
      const Expr step = at(i)[kStep] - span.start;
      if (prefetches_weights_) prefetch_weights(span, first_row / tile_.mr, step, steps);
      if (!prefetches_rows_ || steps == 1) return;
      // The tile's rows are spread over its steps, one in each period.
      const int64_t steps_for_row = std::max(guess(span.length, 0) / tile_.mr, steps);
      const auto period = static_cast<int64_t>(std::bit_floor<uint64_t>(steps_for_row));
      w_.branch(is_last && step % period < steps, [&] { prefetch_row(first_row + step / period); });
    };
    const auto epilogue = [&](const Expr& first_row, const Expr& rows) {
      if (epilogue_.write) w_.branch(is_last, [&] { epilogue_.write(first_row, rows); });
    };
    write_tiles(w_, tile_,
                {.dtype = plan_.dtype,
                 .m = block_.rows(),
                 .remainder_hint = plan_.m,
                 .k = inner,
                 .a = a,
                 .b = b,
                 .store = store,
                 .prefetch = prefetch,
                 .epilogue = epilogue,
                 .multiply_add = std::bind_front(&Factors::multiply_add, &factors_)});
  }

  /// Weights come from main memory. While the tiles work through one KC of a panel, each step of
  /// each tile moves a pointer through the next KC, so that it arrives at an even pace.
  void prefetch_weights(const Span& span, const Expr& tile, const Expr& step, int64_t steps) {
    const Expr tiles = max(ceil_div(block_.rows(), tile_.mr), 1);
    const Expr pace = ceil_div(kPanelWidth, tiles);  // In elements for each step.
    // After the last KC come the panels of the next task, or those of the next matrix.
    const Expr panels_to_next = plan_.matrices.empty() ? tile_.panels : block_.panel_count();
    const Expr jump = select(span.start + span.length < plan_.k, 0, (panels_to_next - 1) * plan_.k);
    const Expr ahead = (span.length + jump) * kPanelWidth + (tile * span.length + step) * pace;
    const auto prefetch_steps = [&](const Ints& which) {
      for (const int64_t panel : sequence(0, tile_.panels)) {
        for (const int64_t i : which) w_.prefetch(b_at(span.start, panel, 0), ahead + i * pace);
      }
    };
    prefetch_steps({0});
    // With as many tiles as unrolled steps, a round moves the pointer by one cache line at most.
    const int64_t few_rows = (steps - 1) * tile_.mr;
    const bool has_many_rows = proved(plan_.m > kUnrolledSteps * few_rows);
    if (steps == 1 || has_many_rows) return;
    w_.branch(block_.rows() <= few_rows, [&] { prefetch_steps(sequence(1, steps)); });
  }

  /// The epilogue's rows lie far apart, in an order that the hardware does not foresee.
  void prefetch_row(const Expr& row) {
    const Expr column = counter("column", plan_.n);
    for (const Expr& element : epilogue_.accesses(row_, column)) {
      const Expr& offset = element.arg(1);
      const std::optional<Expr> stride = stride_along(offset, row_);
      const bool is_row = stride && !stride->is(0) && stride_along(offset, column) == Expr(1);
      if (!is_row || !nodes_of(offset, Kind::Load).empty()) continue;
      for (const int64_t panel : sequence(0, tile_.panels)) {
        const Index at{block_.first_row() + row, (block_.panel(0) + panel) * kPanelWidth};
        w_.prefetch(substitute(element, {row_, column}, at));
      }
    }
  }

  Writer& w_;
  const Factors& factors_;
  const ResultBlock& block_;
  const ResultBlock::Plan& plan_;
  const Tile& tile_;
  const RowEpilogue& epilogue_;
  Index batch_;
  Expr matrix_;
  Expr row_;  ///< Stands for any row of A.
  bool prefetches_weights_, prefetches_rows_;
  Axes k_loops_;
};

}  // namespace

void write_gemm(const Tiling& tiling, const Factors& factors, const ResultBlock& block,
                const RowEpilogue& epilogue) {
  tiling.w.loops(block.plan().matrices, [&](const Index& matrix) {
    GemmWriter(tiling, factors, block, epilogue, matrix).write();
  });
}

}  // namespace flambeau
