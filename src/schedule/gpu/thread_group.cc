#include "schedule/gpu/thread_group.h"

#include <bit>

#include "expr/traverse.h"
#include "loops/reduction.h"
#include "schedule/gpu/wide_copies.h"

namespace flambeau::gpu {
namespace {

/// The value assumed for a dynamic size that has no hint.
constexpr int64_t kUsualSize = 256;
constexpr int64_t kTermsForEachLane = 8;
/// Across rows, one thread takes a row up to this length, or when there are this many rows.
constexpr int64_t kShortRow = 64, kEnoughRows = 32768;
/// Sixteen floats fill two 32-byte memory sectors.
constexpr int64_t kRowsAcross = 16;

int64_t usual_count(const Exprs& counters) {
  return guess(element_count(extents_of(counters)), kUsualSize);
}

}  // namespace

int64_t lanes_for(int64_t least) {
  return static_cast<int64_t>(
      std::bit_ceil<uint64_t>(std::clamp<int64_t>(least, 1, kBlockThreads)));
}

GroupShape GroupShape::choose(const Expr& value, const Exprs& rows, const Expr& columns) {
  int64_t terms = 0;
  bool along = rows.empty();
  for (const Expr& reduction : nodes_of(value, Kind::Reduce)) {
    const auto is_inner = [&](const Expr& v) { return v.is_counter() && !contains(rows, v); };
    if (std::ranges::any_of(free_variables(reduction), is_inner)) continue;
    const Exprs counters = counters_of(reduction);
    terms = std::max(terms, usual_count(counters));
    along = along || std::ranges::any_of(counters, [&](const Expr& k) {
              return scattered_loads(reduction, k) <= scattered_loads(reduction, rows.back());
            });
  }
  const int64_t length = std::max(terms, guess(columns, kUsualSize));
  if (along) return {length <= kRowsAcross ? 1 : lanes_for(length / kTermsForEachLane)};
  if (length <= kShortRow || usual_count(rows) >= kEnoughRows) return {};
  return {kBlockThreads / std::min(lanes_for(usual_count(rows)), kRowsAcross), true};
}

ThreadGroup::ThreadGroup(const Context& context, const ThreadId& id, const Shape& rows,
                         GroupShape layout)
    : Lanes(context, id.thread, layout.lanes, layout.across_rows ? layout.rows_in_block() : 1),
      target_(context.target),
      layout_(layout),
      local_row_(layout.across_rows ? id.thread % layout.rows_in_block() : id.thread / lanes()) {
  const Expr number = id.block * layout.rows_in_block() + local_row_, count = element_count(rows);
  has_row_ = number < count;
  row_ = unflatten(writer().let("row", max(min(number, count - 1), 0)), rows);
}

int64_t ThreadGroup::neighbours_for(const Expr& e, const Expr& count) const {
  return layout_.across_rows ? 1 : elements_in_load(target_, e, count);
}

void ThreadGroup::stride_loop(const Expr& count, int64_t neighbours,
                              const Writer::LoopBody& body) const {
  writer().loops({share_of(count, neighbours) / neighbours, neighbours},
                 [&](const Index& j) { body((j[0] * lanes() + lane()) * neighbours + j[1]); });
}

}  // namespace flambeau::gpu
