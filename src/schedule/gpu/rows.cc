#include "schedule/gpu/rows.h"

#include "expr/traverse.h"
#include "loops/reduction.h"
#include "schedule/gpu/generators.h"
#include "schedule/gpu/reduction.h"

namespace flambeau::gpu {
namespace {

/// With this many more columns than terms, reducing again for each is better than a few long rows.
constexpr int64_t kMostColumnsForATerm = 16;

}  // namespace

Rows::Rows(const Tensor& value, const std::function<Exprs(const Index&)>& destination) {
  Axes axes;
  const Index index = mapped(value.shape(), [&](const Expr& n) {
    return n.is(1) ? 0 : axes.counters.emplace_back(counter("i", n));
  });
  axes.exprs = joined(destination(index), {value(index)});
  axes = split_and_coalesce(axes);
  exprs_ = axes.exprs;

  const Exprs reductions = nodes_of(exprs_.back(), Kind::Reduce);
  int64_t terms = 0;
  for (const Expr& r : reductions) terms += guess(element_count(extents_of(part(r.args(), 1))));
  for (const Expr& k : axes.counters) {
    const auto needs = [&](const Expr& reduction) { return depends_on(reduction, k); };
    (std::ranges::any_of(reductions, needs) ? rows_ : columns_).push_back(k);
  }
  if (guess(element_count(extents_of(columns_))) >= kMostColumnsForATerm * terms) {
    rows_ = axes.counters;
    columns_.clear();
  }
  if (reductions.empty()) return;
  layout_ = GroupShape::choose(exprs_.back(), rows_, element_count(extents_of(columns_)));
}

void Rows::write(Writer& w, const ThreadId& id, const Store& store) const {
  ThreadGroup group(w, id, extents_of(rows_), layout_);
  Axes row{columns_, Axes{rows_, exprs_}.at(group.row())};
  row.exprs.back() = reduce_together(group, row.exprs.back());
  w.branch(group.has_row(), [&] {
    group.stride_loop(element_count(row.extents()), [&](const Expr& column) {
      const Exprs exprs = row.at(unflatten(column, row.extents()));
      store(without(exprs, std::ssize(exprs) - 1), exprs.back());
    });
  });
}

void write_rows(Writer& w, const Tensor& value, const Array& out) {
  const Rows rows(value, [&](const Index& i) { return Exprs{flatten(i, value.shape())}; });
  rows.write(w, launch(w, rows.blocks()),
             [&](const Exprs& offset, const Expr& element) { w.store(out[offset[0]], element); });
}

void write_untiled(const Tensor& value, const Tiling& tiling) {
  const Rows rows(value, std::identity());
  rows.write(tiling.w, launch(tiling.w, rows.blocks()), tiling.epilogue);
}

}  // namespace flambeau::gpu
