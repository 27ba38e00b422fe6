// Scan and scatter, which together also compact a tensor by a mask.
//   scan: a thread group for each row
//     each thread sums one stretch; the threads' totals are scanned; each writes its stretch
//   scatter: a thread for each position along the parallel axes
//     its updates, in order
#include "schedule/gpu/generators.h"
#include "schedule/gpu/thread_group.h"

namespace flambeau::gpu {

// Each lane takes one stretch of a row. It reads that once for its total, and again to write it.
void write_parallel(const Scan& op, Writer& w, const Tensors& in, const Array& out) {
  const Tensor& x = in[0];
  const Shape rows = without(x.shape(), op.axis);
  const Expr& length = x.size(op.axis);
  const Exprs any_row = mapped(rows, [](const Expr& n) { return counter("i", n); });
  const GroupShape layout = GroupShape::choose(
      reduce_over(op.combiner, {length},
                  [&](const Index& k) { return x(inserted(any_row, op.axis, k[0])); }),
      any_row);
  ThreadGroup group(w, launch(w, layout.blocks(rows)), rows, layout);
  const Expr stretch = ceil_div(length, group.lanes()), first = group.lane() * stretch;
  const Expr total = w.cell("total", identity(op.combiner, x.dtype()));
  const auto walk = [&](bool writes) {
    w.loop("k", min(stretch, length - first), [&](const Expr& k) {
      const Index i = inserted(group.row(), op.axis, first + k);
      w.store(total, combine(op.combiner, total, x(i)));
      if (writes) w.store(out[flatten(i, x.shape())], total);
    });
  };
  if (group.lanes() > 1) {
    walk(false);
    w.store(total, group.combine_earlier(op.combiner, total));
  }
  w.branch(group.has_row(), [&] { walk(true); });
}

void write_parallel(const Scatter& op, Writer& w, const Tensors& in, const Array& out) {
  const Shape rows = picked(in[Scatter::kUpdates].shape(), op.parallel_axes);
  const ThreadGroup group(w, launch(w, GroupShape().blocks(rows)), rows, {});
  w.branch(group.has_row(), [&] { op.write_in_order(w, in, out, op.parallel_axes, group.row()); });
}

}  // namespace flambeau::gpu
