// Operators that read or write at positions held in tensors, or whose sizes depend on data.
#include "frontend/onnx/ops/families.h"

namespace flambeau::onnx {
namespace {

using aten::take_along;

Tensor positions_in(Operation& op, const Tensor& given, const Expr& size) {
  return aten::checked_positions(op.b, given, size, aten::Negatives::FromEnd);
}

Outputs gather(Operation& op) {
  const Tensor x = op.tensor(0), given = op.inlined(op.tensor(1));
  const int64_t axis = op.axis("axis", x.rank(), 0);
  const std::optional<Expr> known =
      element_count(given.shape()).is(1) ? KnownNumbers::index_of(given.element()) : std::nullopt;
  if (!known) return take_along(x, axis, positions_in(op, given, x.size(axis)));
  const Tensor row = op.aten("select", {{"self", x}, {"dim", axis}, {"index", *known}});
  return reshape(row, aten::spliced(x.shape(), axis, axis + 1, given.shape()));
}

/// Input 1, for ATen operators that check positions themselves but take no negative ones.
Tensor element_positions(Operation& op, const Tensor& x, int64_t axis) {
  const Expr size = cast(DType::I64, x.size(axis));
  return transform(cast(DType::I64, op.tensor(1, x.rank(), x.rank())),
                   [&](const Expr& i) { return select(i < -size, i, aten::from_end(i, size)); });
}

Outputs gather_elements(Operation& op) {
  const Tensor x = op.tensor(0);
  const int64_t axis = op.axis("axis", x.rank(), 0);
  return op.aten("gather", {{"self", x}, {"dim", axis}, {"index", element_positions(op, x, axis)}});
}

/// One tensor for each axis that the tuples of input 1 index, after `batch` shared axes.
Tensors tuple_positions(Operation& op, const Tensor& x, int64_t batch) {
  const Tensor tuples = cast(DType::I64, op.tensor(1, 1));
  const int64_t last = tuples.rank() - 1, length = op.fixed(tuples.size(last));
  require(0 <= batch && batch <= last && length > 0 && batch + length <= x.rank(),
          "the indices do not fit the data");
  const Shape rows = without(tuples.shape(), last);
  aten::with_shape(op.b, iota(part(x.shape(), 0, batch)), part(rows, 0, batch));
  return mapped(sequence(0, batch + length), [&](int64_t axis) {
    return axis < batch ? compute(
                              rows, [&](const Index& i) { return cast(DType::I64, i[axis]); })
                        : pick(tuples, last, axis - batch);
  });
}

Outputs gather_tuples(Operation& op) {
  const Tensor x = op.tensor(0);
  return op.aten("index",
                 {{"self", x}, {"indices", tuple_positions(op, x, op.integer("batch_dims", 0))}});
}

/// ATen's name for the attribute `reduction`. It is empty for none.
std::string scatter_reduction(Operation& op) {
  constexpr std::array kNames{"", "sum", "prod", "amax", "amin", "mean"};
  return kNames[op.choice("reduction", {"none", "add", "mul", "max", "min", "mean"})];
}

Outputs scatter_elements(Operation& op) {
  const Tensors in = alike({op.tensor(0), op.tensor(2)});
  const int64_t axis = op.axis("axis", in[0].rank(), 0);
  const Tensor positions = element_positions(op, in[0], axis);
  return op.aten("scatter", {{"self", in[0]},
                             {"dim", axis},
                             {"index", positions},
                             {"src", aten::with_shape(op.b, in[1], positions.shape())},
                             {"reduce", scatter_reduction(op)}});
}

Outputs scatter_tuples(Operation& op) {
  const Tensors in = alike({op.tensor(0), op.tensor(2)}), positions = tuple_positions(op, in[0], 0);
  const Tensor updates = aten::with_shape(
      op.b, in[1], joined(positions[0].shape(), part(in[0].shape(), std::ssize(positions))));
  return op.aten("index_put", {{"self", in[0]},
                               {"indices", positions},
                               {"values", updates},
                               {"reduce", scatter_reduction(op)}});
}

Outputs scatter_into_cache(Operation& op) {
  const Tensor cache = op.tensor(0);
  const int64_t axis = op.axis("axis", cache.rank(), -2);
  require(axis > 0, "the axis is that of the batch");
  const Tensor given = op.tensor(1, cache.rank(), cache.rank());
  const Tensor update = aten::with_shape(op.b, given, with(cache.shape(), axis, given.size(axis)));
  const Shape batch{cache.size(0)};
  const Tensor starts =
      aten::with_shape(op.b, cast(DType::I64, op.optional(2).value_or(full(batch, 0))), batch);
  const bool wraps = op.choice("mode", {"linear", "circular"}) == 1;
  const Tensor positions = compute(update.shape(), [&](const Index& i) {
    const Expr position = starts({i[0]}) + cast(DType::I64, i[axis]);
    return wraps ? position % cast(DType::I64, cache.size(axis)) : position;
  });
  return op.aten("scatter",
                 {{"self", cache}, {"dim", axis}, {"index", positions}, {"src", update}});
}

Outputs reverse_sequences(Operation& op) {
  const Tensor x = op.tensor(0, 2);
  const int64_t batch = op.axis("batch_axis", 2, 1), time = op.axis("time_axis", 2, 0);
  const Tensor lengths = aten::checked_positions(
      op.b, aten::with_shape(op.b, op.tensor(1), {x.size(batch)}), x.size(time) + 1);
  return compute(x.shape(), [&](const Index& i) {
    const Expr length = aten::as_index(lengths({i[batch]}));
    return read_clamped(x, with(i, time, select(i[time] < length, length - 1 - i[time], i[time])));
  });
}

/// Input 0 and the attribute `axis`. Without that attribute, the input is flattened.
std::pair<Tensor, int64_t> along_axis_or_flat(Operation& op) {
  const Tensor x = op.has("axis") ? op.tensor(0) : aten::flattened(op.tensor(0));
  return {x, op.axis("axis", x.rank(), 0)};
}

Outputs compress(Operation& op) {
  const auto [x, axis] = along_axis_or_flat(op);
  const Tensor flags = op.tensor(1, 1, 1);
  return take_along(x, axis,
                    aten::true_offsets(op.b, slice(flags, 0, 0, min(flags.size(0), x.size(axis)))));
}

/// Gives the unique slices, the first place of each, the inverse indices, and the counts.
Outputs unique(Operation& op) {
  const auto [x, axis] = along_axis_or_flat(op);
  const Tensors sorted = aten_results(op.b, "unique_dim", {{"self", x}, {"dim", axis}}, 3);
  const Tensor &inverse = sorted[1], &counts = sorted[2];
  const Tensor firsts = op.b.emit(
      Scatter{Combiner::Min},
      {full(counts.shape(), identity(Combiner::Min, DType::I64)), inverse, iota(inverse.shape())});
  if (op.flag("sorted", true)) return Tensors{sorted[0], firsts, inverse, counts};
  const Tensor order = op.b.emit(Argsort(), {firsts}), ranks = op.b.emit(Argsort(), {order});
  return Tensors{take_along(sorted[0], axis, order), take_along(firsts, 0, order),
                 take_along(ranks, 0, inverse), take_along(counts, 0, order)};
}

// Of equal elements, the one with the lower index comes first. ATen's `topk` does not promise that.
Outputs top_k(Operation& op) {
  op.ignore("sorted");
  const Tensor x = op.tensor(0);
  const int64_t axis = op.axis("axis", x.rank(), -1);
  const Expr k = checked_shape(op.b, {op.has(1) ? op.number(1) : op.integer("k")})[0];
  op.b.assume(k <= x.size(axis), "cannot take {} of {} elements", {k, x.size(axis)});
  const bool largest = op.flag("largest", true);
  const Tensor order = proved(eq(k, 0))
                           ? iota(with(x.shape(), axis, 0))
                           : op.b.emit(Argsort{axis, largest, k},
                                       {x, full(with(x.shape(), axis, 1), cast(DType::I64, 0))});
  return Tensors{aten::gather_along(x, axis, order), order};
}

}  // namespace

Converters indexing() {
  return {
      {"Gather", gather},
      {"GatherElements", gather_elements},
      {"GatherND ms.GatherND", gather_tuples},
      {"Scatter ScatterElements", scatter_elements},
      {"ScatterND", scatter_tuples},
      {"TensorScatter", scatter_into_cache},
      {"ReverseSequence", reverse_sequences},
      {"NonZero",
       [](Operation& op) {
         return aten::transposed(op.aten("nonzero", {{"self", op.tensor(0)}}));
       }},
      {"Compress", compress},
      {"Unique", unique},
      {"TopK", top_k},
  };
}

}  // namespace flambeau::onnx
