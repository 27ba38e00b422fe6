#include "schedule/gpu/gemv.h"

#include "expr/traverse.h"
#include "loops/reduction.h"
#include "schedule/gpu/tile.h"
#include "schedule/gpu/wide_copies.h"

namespace flambeau::gpu {
namespace {

/// The most columns for one thread. Neighbouring threads together cover a panel's width of columns.
constexpr int64_t kMostColumns = 4;
constexpr int64_t kPiecesForEachLane = 4;

}  // namespace

Gemv::Gemv(const Tiling& tiling, const Factors& factors, int64_t threads)
    : tiling_(tiling),
      batch_(factors.batch),
      left_(widen(factors.left.decoded())),
      right_(widen(factors.right.decoded())),
      rows_(std::clamp<int64_t>(left_.size(-2)->range.hi, 1, kMostRows)),
      depth_(factors.right.format().elements_in_round()) {
  const Index any_batch(batch_.size(), 0);
  const bool along_depth = factors.right.encoding().packing != Packing::Panels &&
                           lies_along_depth([&](const Expr& line, const Expr& k) {
                             return right_(joined(any_batch, {line, k}));
                           });
  const Expr word = factors.right.word(coordinates(right_.shape()));
  if (along_depth) {
    depth_ *= elements_in_load(tiling.target, word, right_.size(-1) / depth_);
  } else {
    columns_ = std::min(elements_in_load(tiling.target, word, right_.size(-2)), kMostColumns);
  }
  const int64_t lanes = lanes_for(guess(right_.size(-1)) / depth_ / kPiecesForEachLane);
  layout_ = {std::min(lanes, along_depth ? threads : threads * columns_ / kPanelWidth),
             !along_depth, threads};
}

void Gemv::add_piece(const Array& sums, const Index& group, const Expr& first) const {
  Writer& w = tiling_.w;
  const auto at = [&](const Expr& line, const Expr& d) {
    return joined(part(group, 0, std::ssize(batch_)), {line, first + d});
  };
  const Fragment weights{w.allocate("weights", right_.dtype(), columns_ * depth_), columns_,
                         depth_};
  const auto decode = [&](const Expr& c, const Expr& d) {
    w.store(weights(c, d), right_(at(group.back() * columns_ + c, d)));
  };
  if (columns_ == 1) {
    w.loop("d", depth_, [&](const Expr& d) { decode(0, d); });
  } else {
    // The loop over a word's elements is unrolled, so that they share one load.
    w.loop("c", columns_, [&](const Expr& c) {
      for (const int64_t d : sequence(0, depth_)) decode(c, d);
    });
  }
  w.loop("row", rows_, [&](const Expr& row) {
    w.branch(row < left_.size(-2), [&] {
      const Array x = w.allocate("x", left_.dtype(), depth_);
      w.loop("d", depth_, [&](const Expr& d) { w.store(x[d], left_(at(row, d))); });
      w.loop("c", columns_, [&](const Expr& c) {
        Expr piece = x[0] * weights(c, 0);
        for (const int64_t d : sequence(1, depth_)) {
          piece = is_float(piece.type()) ? fma(x[d], weights(c, d), piece)
                                         : x[d] * weights(c, d) + piece;
        }
        const Expr sum = sums[row * columns_ + c];
        w.store(sum, sum + cast(sum.type(), piece));
      });
    });
  });
}

void Gemv::write(const ThreadId& id) const {
  Writer& w = tiling_.w;
  ThreadGroup group(tiling_, id, groups(), layout_);
  const Expr pieces = right_.size(-1) / depth_;
  const int64_t count = rows_ * columns_;
  const Array sums =
      w.allocate("sums", sum_type(left_.dtype(), ceil_div(pieces, group.lanes())), count);
  w.loop("i", count, [&](const Expr& i) { w.store(sums[i], cast(sums.memory.type(), 0)); });
  group.stride_loop(pieces, 1,
                    [&](const Expr& piece) { add_piece(sums, group.row(), piece * depth_); });

  const Array totals = w.allocate("totals", left_.dtype(), count);
  w.loop("i", count, [&](const Expr& i) { w.store(totals[i], cast(left_.dtype(), sums[i])); });
  group.combine_each(Combiner::Sum, totals, count);
  w.branch(group.has_row(), [&] {
    group.stride_loop(min(left_.size(-2), rows_) * columns_, 1, [&](const Expr& i) {
      Expr total = totals[0];  // A dynamic index would move the array out of registers.
      for (const int64_t each : sequence(1, count)) {
        total = select(eq(i, each), totals[each], total);
      }
      const Index batch = part(group.row(), 0, std::ssize(batch_));
      tiling_.epilogue(joined(batch, {i / columns_, group.row().back() * columns_ + i % columns_}),
                       w.let("total", total));
    });
  });
}

}  // namespace flambeau::gpu
