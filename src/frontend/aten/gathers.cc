// Operators that read at positions held in tensors.
#include "frontend/aten/families.h"
#include "frontend/aten/support/indexing.h"
#include "frontend/aten/support/iteration.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"

namespace flambeau::aten {
namespace {

Results index(Builder& b, Args& args) {
  return advanced_index(b, args.tensor("self"), args.optional_tensors("indices"));
}

Results masked_index(Builder& b, Args& args) {
  const Tensor found =
      advanced_index(b, args.tensor("self"), args.optional_tensors("indices"), false);
  return zip(b, {args.tensor("mask"), found},
             [&](const Exprs& x) { return select(x[0], x[1], as(x[1], args.number("fill"))); });
}

Results embedding(Builder& b, Args& args) {
  args.ignore("padding_idx", "scale_grad_by_freq", "sparse");  // For gradients.
  const Tensor weight = args.tensor("weight");
  return take_along(weight, 0, checked_positions(b, args.tensor("indices"), weight.size(0)));
}

Results index_select(Builder& b, Args& args) {
  const Tensor given = args.tensor("self"), x = at_least(1, given);
  const int64_t axis = args.axis("dim", x.rank());
  const Tensor rows =
      take_along(x, axis, checked_positions(b, flattened(args.tensor("index")), x.size(axis)));
  return given.rank() == 0 ? view_as(b, rows, {}) : rows;
}

Results gather(Builder& b, Args& args) {
  args.ignore("sparse_grad");
  const Tensor x = at_least(1, args.tensor("self")), index = args.tensor("index"),
               positions = at_least(1, index);
  const int64_t axis = args.axis("dim", x.rank());
  if (element_count(index.shape()).is(0)) return full(index.shape(), cast(x.dtype(), 0));
  for (const int64_t other : other_axes({axis}, x.rank())) {
    b.assume(positions.size(other) <= x.size(other), "the index has size {} where the data has {}",
             {positions.size(other), x.size(other)});
  }
  return reshape(gather_along(x, axis, checked_positions(b, positions, x.size(axis))),
                 index.shape());
}

Results take(Builder& b, Args& args) {
  const Tensor x = flattened(args.tensor("self"));
  return take_along(x, 0,
                    checked_positions(b, args.tensor("index"), x.size(0), Negatives::FromEnd));
}

Results take_along_dim(Builder& b, Args& args) {
  Tensor x = args.tensor("self"), positions = args.tensor("indices");
  if (!args.has("dim")) {
    return take_along(flattened(x), 0,
                      checked_positions(b, flattened(positions), element_count(x.shape())));
  }
  const int64_t axis = args.axis("dim", x.rank());
  const Shape shape =
      broadcast_shape(b, {with(x.shape(), axis, 1), with(positions.shape(), axis, 1)});
  x = broadcast_to(b, x, with(shape, axis, x.size(axis)));
  positions = broadcast_to(b, positions, with(shape, axis, positions.size(axis)));
  return gather_along(x, axis, checked_positions(b, positions, x.size(axis), Negatives::FromEnd));
}

/// The number of steps that a binary search of `length` elements needs.
Expr halvings(const Expr& length) {
  constexpr int64_t kMostBits = 48;
  Expr count = 0;
  for (int64_t bit = 0; bit < kMostBits; ++bit) {
    count = count + min(length / (int64_t{1} << bit), 1);
  }
  return count;
}

/// A binary search along the last axis.
Tensor search(Builder& b, const Tensor& given, const Tensor& wanted, bool right) {
  const DType dtype = result_type({given, wanted});
  const Tensor sorted = widen(cast(dtype, b.emit(given))), values = widen(cast(dtype, wanted));
  const int64_t batch = sorted.rank() - 1;
  const Shape& shape = values.shape();
  if (batch > 0) with_shape(b, values, with(sorted.shape(), batch, values.size(batch)));
  const Tensors whole{full(shape, cast(DType::I64, 0)),
                      full(shape, cast(DType::I64, sorted.size(batch)))};
  return scan_loop(
      b, halvings(sorted.size(batch)), whole, [&](Builder&, const Expr&, const Tensors& range) {
        const Expr &begin = range[0].element(), &end = range[1].element(),
                   middle = (begin + end) >> 1;
        const Expr found =
            read_clamped(sorted, joined(part(coordinates(shape), 0, batch), {as_index(middle)}));
        const Expr lies_after = !(right ? found > values.element() : found >= values.element());
        return Tensors{{shape, select(begin < end && lies_after, middle + 1, begin)},
                       {shape, select(lies_after, end, middle)}};
      })[0];
}

Results searchsorted(Builder& b, Args& args) {
  Tensor sorted = args.tensor(args.either({"boundaries", "sorted_sequence"}));
  if (args.has("sorter")) {
    sorted = gather_along(sorted, sorted.rank() - 1,
                          checked_positions(b, args.tensor("sorter"), sorted.size(-1)));
  }
  const bool right = args.flag("right"), right_side = args.text("side") == "right";
  const Operand wanted = args.operand("self");
  const Tensor found =
      search(b, sorted, cast(result_type({sorted, wanted}), wanted.tensor), right || right_side);
  return cast(args.flag("out_int32") ? DType::I32 : DType::I64, found);
}

Results is_in(Builder& b, Args& args) {
  constexpr int64_t kMostCompared = 128;
  args.ignore("assume_unique");
  const OperandList in{args.operand(args.either({"element", "elements"})),
                       args.operand(args.either({"test_element", "test_elements"}))};
  const Tensor x = widen(cast(result_type(in), in[0].tensor)),
               set = flattened(widen(cast(result_type(in), in[1].tensor)));
  const bool inverts = args.flag("invert");
  if (proved(set.size(0) <= kMostCompared)) {
    return compute(x.shape(), [&](const Index& i) {
      const auto matches = [&](const Index& k) { return eq(x(i), set(k)); };
      return ne(reduce_over(Combiner::Max, set.shape(), matches), inverts);
    });
  }
  // The search needs a total order, so it treats NaN as infinity. NaN sorts after any true
  // infinity, and never compares equal.
  const Tensor sorted = b.emit(take_along(set, 0, b.emit(Argsort(), {set})));
  const Tensor ordered = transform(sorted, [](const Expr& e) {
    return is_float(e.type()) ? select(is_nan(e), INFINITY, e) : e;
  });
  const Tensor places = search(b, ordered, x, /*right=*/false);
  return compute(x.shape(), [&](const Index& i) {
    const Expr place = as_index(places(i));
    return ne(guard(in_range(place, set.size(0)), eq(sorted({place}), x(i)), false), inverts);
  });
}

}  // namespace

Converters gathers() {
  return {
      {"index _unsafe_index", index},
      {"_unsafe_masked_index", masked_index},
      {"embedding", embedding},
      {"index_select", index_select},
      {"gather", gather},
      {"take", take},
      {"take_along_dim", take_along_dim},
      {"searchsorted bucketize", searchsorted},
      {"isin", is_in},
  };
}

}  // namespace flambeau::aten
