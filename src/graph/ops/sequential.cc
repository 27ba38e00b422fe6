#include "graph/ops/sequential.h"

#include "expr/polynomial.h"
#include "expr/traverse.h"

namespace flambeau {
namespace {

/// Whether `a` sorts strictly below `b`.
Expr sorts_below(const Expr& a, const Expr& b) {
  return is_float(a.type()) ? a < b || (is_nan(b) && !is_nan(a)) : a < b;
}

/// Merges each pair of adjacent sorted runs of `from`, each `width` long, into `to`.
void merge_runs(Writer& w, const Array& from, const Array& to, const Expr& length,
                const Expr& width, const std::function<Expr(const Expr&, const Expr&)>& precedes) {
  w.loop("pair", ceil_div(length, 2 * width), [&](const Expr& pair) {
    const Expr begin = pair * 2 * width;
    const Expr middle = min(begin + width, length), end = min(begin + 2 * width, length);
    const Expr left = w.cell("left", begin), right = w.cell("right", middle);
    w.loop("step", end - begin, [&](const Expr& step) {
      const Expr right_first =
          guard(left < middle && right < end, precedes(from[right], from[left]), right < end);
      const Expr take_right = w.let("take_right", right_first);
      w.store(to[begin + step], from[select(take_right, right, left)]);
      w.store(right, right + cast(DType::Index, take_right));
      w.store(left, left + cast(DType::Index, !take_right));
    });
  });
}

void update(Writer& w, const Scatter& op, const Expr& element, const Expr& value) {
  w.store(element, op.combiner
                       ? cast(value.type(), combine(*op.combiner, widen(element), widen(value)))
                       : value);
}

constexpr int64_t kScatterLanes = 16, kScatterBlock = 4096;

/// For updates whose last axis goes to a contiguous run of elements. Two such runs are either
/// disjoint or identical. Each destination belongs to one thread, so its updates keep their order.
void write_runs(Writer& w, const Scatter& op, const Tensors& in, const Array& out,
                const Ints& parallel) {
  using enum Scatter::Operand;
  const Shape& shape = in[kUpdates].shape();
  const Expr &length = shape.back(), blocks = ceil_div(length, kScatterBlock);
  const Shape rows = picked(shape, parallel);
  const Shape in_order =
      with(without(shape, std::ssize(shape) - 1), parallel, Shape(rows.size(), 1));
  const Expr owners =
      select(element_count(in_order) > 1 && element_count(rows) * blocks < thread_count(),
             max(thread_count(), 1), 1);
  const Index task = w.tasks(joined(rows, {blocks, owners}), element_count(shape) * 2);
  const Expr block = task[rows.size()] * kScatterBlock;
  w.loops(in_order, [&](const Index& rest) {
    const Index row = with(rest, parallel, task);
    const Expr place = w.let("place", cast(DType::Index, in[kOffsets](joined(row, {0}))));
    const Expr begin = w.let("begin", max(block, -place));
    const Expr end =
        min(min(block + kScatterBlock, length), element_count(in[kBase].shape()) - place);
    w.branch(eq(place / max(length, 1) % owners, task.back()), [&] {
      w.vector_loop(w.let("count", max(end - begin, 0)), kScatterLanes, [&](const Expr& i) {
        const Expr k = begin + i;
        update(w, op, out[place + k], in[kUpdates](joined(row, {k})));
      });
    });
  });
}

}  // namespace

TensorType Scan::infer(Operands& in) const {
  in.require_count(1, 1);
  require_axes(in[0], {axis});
  require(!is_half(in[0].dtype), "widen ", in[0], " before scanning it");
  return in[0];
}

// Along any axis but the last, neighbouring rows are scanned together, one in each lane.
void Scan::write(Writer& w, const Tensors& in, const Array& out) const {
  constexpr int64_t kLanes = 8, kRowsInTask = 128;
  const Tensor& x = in[0];
  const DType carried = accumulator(x.dtype());
  const auto step = [&](const Expr& total, const Index& i) {
    w.store(total, combine(combiner, total, cast(carried, x(i))));
    w.store(out[flatten(i, x.shape())], cast(x.dtype(), total));
  };
  const Shape rows = without(x.shape(), axis);
  if (axis == x.rank() - 1 || proved(rows.back() < kLanes / 2)) {
    const Index row = w.tasks(rows, element_count(x.shape()) * 4);
    const Expr total = w.cell("total", identity(combiner, carried));
    return w.loop("k", x.size(axis), [&](const Expr& k) { step(total, inserted(row, axis, k)); });
  }
  const int64_t last = std::ssize(rows) - 1;
  const Index task =
      w.tasks(with(rows, last, ceil_div(rows[last], kRowsInTask)), element_count(x.shape()) * 2);
  const Expr first = task[last] * kRowsInTask;
  const Array totals = w.allocate("totals", carried, kRowsInTask);
  const auto for_rows = [&](const Writer::LoopBody& body) {
    w.vector_loop(min(rows[last] - first, kRowsInTask), kLanes, body);
  };
  for_rows([&](const Expr& r) { w.store(totals[r], identity(combiner, carried)); });
  w.loop("k", x.size(axis), [&](const Expr& k) {
    for_rows(
        [&](const Expr& r) { step(totals[r], inserted(with(task, last, first + r), axis, k)); });
  });
}

TensorType TrueOffsets::infer(Operands& in) const {
  in.require_count(2, 2);
  require(in[kFlags].dtype == DType::Bool && in[kFlags].rank() == 1,
          "expected a vector of bool, got ", in[kFlags]);
  require(count.type() == DType::Index && !refuted(count >= 0), count, " is not a size");
  in.assume_type(kEnds, "tensor of ends", {DType::I64, {ceil_div(in[kFlags].shape[0], kBlock)}});
  return {DType::I64, {count}};
}

// Each position is stored, and the next overwrites it unless its flag is true. So no branch depends
// on a flag.
void TrueOffsets::write(Writer& w, const Tensors& in, const Array& out) const {
  const Tensor &flags = in[kFlags], &ends = in[kEnds];
  const Expr block = w.tasks(ends.shape(), flags.size(0) * 4)[0], first = block * kBlock;
  const auto end_of = [&](const Expr& which) {
    return cast(DType::I64, clamp(cast(DType::Index, read_or(ends, {which}, 0)), 0, count));
  };
  const Expr end = w.let("end", end_of(block)), next = w.cell("next", end_of(block - 1));
  w.branch(next < end, [&] {
    w.loop("i", min(flags.size(0) - first, kBlock), [&](const Expr& i) {
      w.branch(next < end, [&] {
        w.store(out[cast(DType::Index, next)], cast(DType::I64, first + i));
        w.store(next, next + cast(DType::I64, flags({first + i})));
      });
    });
  });
}

TensorType Argsort::infer(Operands& in) const {
  in.require_count(1, 2);
  require_axes(in[0], {axis});
  if (in.count() == 1) return {DType::I64, in[0].shape};
  require(count.type() == DType::Index, count, " is not a size");
  in.assume_type(1, "tensor of ranks", {DType::I64, with(in[0].shape, axis, 1)});
  in.assume(0 <= count && count <= in[0].shape[axis], "cannot take ", count, " of ", in[0]);
  return {DType::I64, with(in[0].shape, axis, count)};
}

Expr Argsort::precedes(const Expr& a, const Expr& b) const {
  return descending ? sorts_below(b, a) : sorts_below(a, b);
}

Range Argsort::wanted(const Tensors& in, const Index& row) const {
  const Expr& length = in[0].size(axis);
  if (in.size() == 1) return {0, length};
  if (is_top_k) return {0, count};
  return {clamp(cast(DType::Index, in[1](inserted(row, axis, 0))), 0, length - count), count};
}

// A bottom-up merge sort. Each round does two levels, so that the result ends up in `order`.
void Argsort::write(Writer& w, const Tensors& in, const Array& out) const {
  constexpr int kMostRounds = 24;
  const Tensor x = widen(in[0]);
  const Expr& length = x.size(axis);
  const Index row = w.tasks(without(x.shape(), axis), element_count(x.shape()) * 32);
  const Array keys = w.allocate("keys", x.dtype(), length);
  const Array order = w.allocate("order", DType::Index, length);
  const Array spare = w.allocate("spare", DType::Index, length);
  const auto by_keys = [&](const Expr& a, const Expr& b) { return precedes(keys[a], keys[b]); };
  w.loop("k", length, [&](const Expr& k) {
    w.store(keys[k], x(inserted(row, axis, k)));
    w.store(order[k], k);
  });
  w.loop("level", kMostRounds, [&](const Expr& level) {
    const Expr width = w.let("width", max(Expr(1) << (2 * level), 1));
    w.branch(width < length, [&] {
      merge_runs(w, order, spare, length, width, by_keys);
      merge_runs(w, spare, order, length, 2 * width, by_keys);
    });
  });
  const Range ranks = wanted(in, row);
  const Shape shape = with(x.shape(), axis, ranks.count);
  w.loop("k", shape[axis], [&](const Expr& k) {
    w.store(out[flatten(inserted(row, axis, k), shape)], cast(DType::I64, order[ranks.first + k]));
  });
}

// An axis is parallel if some coordinate of the destination varies with that axis and no other.
Scatter Scatter::at(const Shape& base, const Tensor& offsets, std::optional<Combiner> combiner) {
  const Index from = coordinates(offsets.shape()),
              to = unflatten(cast(DType::Index, offsets.element()), base);
  Scatter op{combiner, sequence(0, offsets.rank())};
  std::erase_if(op.parallel_axes, [&](int64_t axis) {
    return from[axis].is(0) || std::ranges::none_of(to, [&](const Expr& place) {
             const auto also_moves = [&](const Expr& i) {
               return i.is_counter() && i != from[axis] && depends_on(place, i);
             };
             const std::optional<Expr> stride = stride_along(place, from[axis]);
             return stride && proved(ne(*stride, 0)) && std::ranges::none_of(from, also_moves);
           });
  });
  return op;
}

TensorType Scatter::infer(Operands& in) const {
  in.require_count(3, 3);
  require_axes(in[kUpdates], parallel_axes);
  require(!is_half(in[kBase].dtype) || (combiner != Combiner::Sum && combiner != Combiner::Product),
          "widen ", in[kBase], " before accumulating in it");
  in.assume_type(kOffsets, "tensor of offsets", {DType::I64, in[kUpdates].shape});
  in.assume_type(kUpdates, "tensor of updates", {in[kBase].dtype, in[kUpdates].shape});
  return in[kBase];
}

Cost Scatter::cost(const Tensors& in) {
  return {0, with(cost_of(0, in).reads, kBase, 0), element_count(in[kUpdates].shape())};
}

void Scatter::write(Writer& w, const Tensors& in, const Array& out) const {
  const Shape& shape = in[kUpdates].shape();
  Ints rows = parallel_axes;
  const int64_t last = in[kUpdates].rank() - 1;
  if (std::erase(rows, last) != 0 && !proved(shape[last] < kScatterLanes / 2) &&
      stride_along(cast(DType::Index, in[kOffsets].element()), coordinates(shape)[last]) ==
          Expr(1)) {
    return write_runs(w, *this, in, out, rows);
  }
  const Expr work = element_count(shape) * 4;
  if (rows == parallel_axes) {
    return write_in_order(w, in, out, rows, w.tasks(picked(shape, rows), work));
  }
  // No two updates along the last axis have the same destination, so it is cut into blocks.
  const Index task =
      w.tasks(joined(picked(shape, rows), {ceil_div(shape[last], kScatterBlock)}), work);
  const Expr first = task.back() * kScatterBlock;
  w.loop("i", min(shape[last] - first, kScatterBlock), [&](const Expr& i) {
    write_in_order(w, in, out, joined(rows, {last}), with(task, std::ssize(rows), first + i));
  });
}

void Scatter::write_in_order(Writer& w, const Tensors& in, const Array& out, const Ints& axes,
                             const Index& position) const {
  w.loops(with(in[kUpdates].shape(), axes, Shape(axes.size(), 1)), [&](const Index& rest) {
    const Index i = with(rest, axes, position);
    const Expr offset = cast(DType::Index, in[kOffsets](i));
    w.branch(in_range(offset, element_count(in[kBase].shape())),
             [&] { update(w, *this, out[offset], in[kUpdates](i)); });
  });
}

}  // namespace flambeau
