#include "schedule/gpu/thread_group.h"

#include <bit>

#include "expr/traverse.h"
#include "loops/reduction.h"

namespace flambeau::gpu {
namespace {

/// What a dynamic size with no hint is taken for.
constexpr int64_t kUsualSize = 256;
constexpr int64_t kTermsForEachLane = 4;
/// Across rows, one thread takes a row up to this length, or when there are this many rows.
constexpr int64_t kShortRow = 64, kEnoughRows = 32768;
/// Sixteen floats fill two of memory's sectors.
constexpr int64_t kRowsAcross = 16;

int64_t power_of_two(int64_t least) {
  return static_cast<int64_t>(
      std::bit_ceil<uint64_t>(std::clamp<int64_t>(least, 1, kBlockThreads)));
}

int64_t usual_count(const Exprs& counters) {
  return guess(element_count(extents_of(counters)), kUsualSize);
}

}  // namespace

ThreadId launch(Writer& w, const Expr& blocks) {
  return {w.tasks({blocks}, 0)[0], w.threads(kBlockThreads)};
}

GroupShape GroupShape::choose(const Expr& value, const Exprs& rows, const Expr& columns) {
  int64_t terms = 0;
  bool along = rows.empty();
  for (const Expr& reduction : nodes_of(value, Kind::Reduce)) {
    const auto is_inner = [&](const Expr& v) { return v.is_counter() && !contains(rows, v); };
    if (std::ranges::any_of(free_variables(reduction), is_inner)) continue;
    const Exprs counters = part(reduction.args(), 1);
    terms = std::max(terms, usual_count(counters));
    along = along || std::ranges::any_of(counters, [&](const Expr& k) {
              return scattered_loads(reduction, k) <= scattered_loads(reduction, rows.back());
            });
  }
  const int64_t length = std::max(terms, guess(columns, kUsualSize));
  if (along) return {length <= kRowsAcross ? 1 : power_of_two(length / kTermsForEachLane)};
  if (length <= kShortRow || usual_count(rows) >= kEnoughRows) return {};
  return {kBlockThreads / std::min(power_of_two(usual_count(rows)), kRowsAcross), true};
}

ThreadGroup::ThreadGroup(Writer& w, const ThreadId& id, const Shape& rows, GroupShape layout)
    : w_(w),
      layout_(layout),
      run_(int64_t{1} << (std::countr_zero<uint64_t>(layout.lanes) / 2)),
      lane_(layout.across_rows ? id.thread / layout.rows_in_block() : id.thread % lanes()),
      local_row_(layout.across_rows ? id.thread % layout.rows_in_block() : id.thread / lanes()) {
  const Expr number = id.block * layout.rows_in_block() + local_row_, count = element_count(rows);
  has_row_ = number < count;
  row_ = unflatten(w.let("row", max(min(number, count - 1), 0)), rows);
}

void ThreadGroup::stride_loop(const Expr& count, const Writer::LoopBody& body) const {
  w_.loop("j", iterations(count), [&](const Expr& j) { body(j * lanes() + lane_); });
}

Expr ThreadGroup::thread_of(const Expr& lane) const {
  return layout_.across_rows ? lane * layout_.rows_in_block() + local_row_
                             : local_row_ * lanes() + lane;
}

Expr ThreadGroup::combine_run(Combiner combiner, const Array& from, const Expr& first,
                              const Expr& count) const {
  const Expr run =
      reduce_over(combiner, {count}, [&](const Index& k) { return from[thread_of(first + k[0])]; });
  return lower_reductions(w_, run, Reductions::Serial);
}

// Each array is written only after the barrier that follows its last readers, so both can be used
// again at once.
const ThreadGroup::Exchange& ThreadGroup::store_partials(Combiner combiner, const Expr& partial) {
  const DType type = partial.type();
  if (!exchanges_.contains(type)) {
    exchanges_.emplace(type, Exchange{w_.shared("lanes", type, kBlockThreads),
                                      w_.shared("runs", type, kBlockThreads)});
  }
  const Exchange& exchange = exchanges_.at(type);
  w_.store(exchange.lanes[thread_of(lane_)], partial);
  w_.barrier();
  w_.branch(lane_ < lanes() / run_, [&] {
    w_.store(exchange.runs[thread_of(lane_)],
             combine_run(combiner, exchange.lanes, lane_ * run_, run_));
  });
  w_.barrier();
  return exchange;
}

Expr ThreadGroup::combine_all(Combiner combiner, const Expr& partial) {
  return w_.let("all",
                combine_run(combiner, store_partials(combiner, partial).runs, 0, lanes() / run_));
}

Expr ThreadGroup::combine_earlier(Combiner combiner, const Expr& partial) {
  const Exchange& exchange = store_partials(combiner, partial);
  const Expr runs = combine_run(combiner, exchange.runs, 0, lane_ / run_);
  const Expr own = combine_run(combiner, exchange.lanes, lane_ / run_ * run_, lane_ % run_);
  Expr earlier = w_.let("earlier", combine(combiner, runs, own));
  w_.barrier();
  return earlier;
}

}  // namespace flambeau::gpu
