// Scan and scatter, which together also compact a tensor by a mask, and quantising.
//   scan: a thread group for each row
//     each thread sums one stretch; the threads' totals are scanned; each writes its stretch
//   scatter: a thread for each position along the parallel axes
//     its updates, in order
//   quantise: a warp for each block of elements, which it holds in shared memory
#include "loops/reduction.h"
#include "loops/views.h"
#include "schedule/gpu/generators.h"
#include "schedule/gpu/reduction.h"

namespace flambeau::gpu {

// Each lane takes one stretch of a row. It reads that once for its total, and again to write it.
void write_parallel(const Scan& op, const Context& context, const Tensors& in, const Arrays& out) {
  Writer& w = context.w;
  const Tensor x = cast(Scan::accumulator(in[0].dtype()), in[0]);
  const Shape rows = without(x.shape(), op.axis);
  const Expr& length = x.size(op.axis);
  const Exprs any_row = mapped(rows, [](const Expr& n) { return counter("i", n); });
  const GroupShape layout = GroupShape::choose(
      reduce_over(op.combiner, {length},
                  [&](const Index& k) { return x(inserted(any_row, op.axis, k[0])); }),
      any_row);
  ThreadGroup group(context, rows, layout);
  const Expr stretch = ceil_div(length, group.lanes()), first = group.lane() * stretch;
  const Expr total = w.cell("total", identity(op.combiner, x.dtype()));
  const auto walk = [&](bool writes) {
    w.loop("k", min(stretch, length - first), [&](const Expr& k) {
      const Index i = inserted(group.row(), op.axis, first + k);
      w.store(total, combine(op.combiner, total, x(i)));
      if (writes) w.store(out[0][flatten(i, x.shape())], cast(in[0].dtype(), total));
    });
  };
  if (group.lanes() > 1) {
    walk(false);
    w.store(total, group.combine_earlier(op.combiner, total));
  }
  w.branch(group.has_row(), [&] { walk(true); });
}

void write_parallel(const Scatter& op, const Context& context, const Tensors& in,
                    const Arrays& out) {
  const ThreadGroup group(context, picked(in[Scatter::kUpdates].shape(), op.parallel_axes), {});
  context.w.branch(group.has_row(), [&] {
    op.write_in_order(context.w, in, out[0], op.parallel_axes, group.row());
  });
}

void write_parallel(const Quantise& op, const Context& context, const Tensors& in,
                    const Arrays& out) {
  const Tensor x = reshape(in[0], {element_count(in[0].shape()) / op.depth, op.depth});
  Writer& w = context.w;
  ThreadGroup group(context, {x.size(0), op.blocks_in_row()},
                    {.lanes = kWarpLanes, .threads = kWarpLanes});
  const auto for_places = [&](const Expr& count, const Writer::LoopBody& body) {
    group.stride_loop(count, 1, body);
    w.barrier();
  };
  // Each thread sums in the same order as a CPU, so that the integers are the same on every target.
  const auto lower = [&](const Expr& e) {
    const bool is_sum = e.kind() == Kind::Reduce && combiner_of(e) == Combiner::Sum;
    return is_sum ? lower_reductions(w, e, Reductions::Vectorised) : reduce_together(group, e);
  };
  const BlockWalk walk{w.shared("values", DType::F32, op.block),
                       w.shared("spare", DType::F32, op.block), for_places, lower};
  const Expr &row = group.row()[0], &block = group.row()[1];
  op.write_block(w, walk, out, row, block,
                 [&](const Expr& place) { return x({row, block * op.block + place}); });
}

}  // namespace flambeau::gpu
