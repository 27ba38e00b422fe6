// Operators whose sizes depend on data, and those that count.
#include "expr/traverse.h"
#include "frontend/aten/families.h"
#include "frontend/aten/support/indexing.h"
#include "frontend/aten/support/iteration.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"

namespace flambeau::aten {
namespace {

Tensor nonzero_rows(Builder& b, const Tensor& x) {
  if (x.rank() == 0) return full({true_offsets(b, x).size(0), 0}, cast(DType::I64, 0));
  return stack(b, true_coordinates(b, x), 1);
}

Results nonzero_static(Builder& b, Args& args) {
  const Tensor rows = b.emit(nonzero_rows(b, args.tensor("self")));
  return compute({args.number("size"), rows.size(1)},
                 [&](const Index& i) { return read_or(rows, i, args.number("fill_value", -1)); });
}

Results masked_select(Builder& b, Args& args) {
  const Tensors in = broadcast(b, {args.tensor("self"), args.tensor("mask")});
  return take_along(flattened(in[0]), 0, true_offsets(b, in[1]));
}

/// For counts [2, 0, 1], the positions [0, 0, 2]: a running sum of marks at the ends of the runs.
Tensor run_numbers(Builder& b, const Tensor& given, const std::optional<Expr>& known_total) {
  const Tensor counts = cast(DType::I64, given);
  check_all(b, transform(counts, [](const Expr& n) { return n >= 0; }),
            "a count of repeats is negative");
  const Expr total = b.item(reduce(Combiner::Sum, counts, {0}), {0, Interval::kMax});
  if (known_total) {
    b.assume(eq(total, *known_total), "the repeats add up to {}, not {}", {total, *known_total});
  }
  const Expr one = cast(DType::I64, 1);
  const Value marks = b.emit(Scatter{Combiner::Sum},
                             {full({known_total.value_or(total)}, one - 1),
                              b.emit(Scan{Combiner::Sum, 0}, {counts}), full(counts.shape(), one)});
  return b.emit(Scan{Combiner::Sum, 0}, {marks});
}

Results repeat_interleave(Builder& b, Args& args) {
  const std::optional<Expr> total =
      args.has("output_size") ? std::optional(args.number("output_size")) : std::nullopt;
  if (!args.has("self")) {
    return cast(args.tensor("repeats").dtype(), run_numbers(b, args.tensor("repeats"), total));
  }
  const Tensor x = args.has("dim") ? args.tensor("self") : flattened(args.tensor("self"));
  const int64_t axis = args.axis("dim", x.rank(), 0);
  if (args.is_tensor("repeats")) {
    return take_along(
        x, axis, run_numbers(b, broadcast_to(b, args.tensor("repeats"), {x.size(axis)}), total));
  }
  const Expr count = args.number("repeats");
  return compute(with(x.shape(), axis, x.size(axis) * count),
                 [&](const Index& i) { return x(with(i, axis, i[axis] / count)); });
}

/// The order that sorts the rows of a matrix: a stable sort by each column, from the last.
Tensor row_order(Builder& b, const Tensor& rows) {
  if (rows.size(1).is(1)) return b.emit(Argsort(), {flattened(rows)});
  return scan_loop(
      b, rows.size(1), {iota({rows.size(0)})},
      [&](Builder& body, const Expr& column, const Tensors& order) {
        return Tensors{take_along(
            order[0], 0, body.emit(Argsort(), {take_along(pick(rows, 1, column), 0, order[0])}))};
      },
      true)[0];
}

/// Returns the unique slices, the inverse indices, and the counts.
Convert unique(bool consecutive) {
  return [=](Builder& b, Args& args) {
    args.ignore("sorted");  // A CPU always sorts.
    const Tensor given = args.tensor("self"),
                 x = args.has("dim") ? at_least(1, given) : flattened(given);
    const int64_t axis = args.axis("dim", x.rank(), 0);
    const Expr& count = x.size(axis);
    const Tensor rows =
        b.emit(reshape(move_axis(x, axis, 0), {count, element_count(without(x.shape(), axis))}));
    const Tensor order = consecutive ? iota({count}) : row_order(b, rows),
                 sorted = widen(b.emit(take_along(rows, 0, order)));
    const Tensor begins = b.emit(compute({count}, [&](const Index& i) {
      return eq(i[0], 0) || reduce_over(Combiner::Max, {rows.size(1)}, [&](const Index& k) {
               return ne(sorted({i[0], k[0]}), sorted({max(i[0] - 1, 0), k[0]}));
             });
    }));
    const Tensor starts = true_offsets(b, begins), none = iota({0});
    const Tensor groups = transform(b.emit(Scan{Combiner::Sum, 0}, {cast(DType::I64, begins)}),
                                    [](const Expr& n) { return n - 1; });
    const Tensor inverse = b.emit(Scatter{.parallel_axes = {0}}, {order, order, groups});
    const Tensor sizes = compute(starts.shape(), [&](const Index& i) {
      return read_or(starts, {i[0] + 1}, count) - starts(i);
    });
    // Along an axis, PyTorch gives all three whatever was asked for.
    const bool with_inverse = args.flag("return_inverse"), with_counts = args.flag("return_counts"),
               all = args.has("dim");
    return Tensors{take_along(x, axis, take_along(order, 0, starts)),
                   all            ? inverse
                   : with_inverse ? reshape(inverse, given.shape())
                                  : none,
                   all || with_counts ? sizes : none};
  };
}

Results combinations(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const int64_t length = args.integer("r", 2), gap = args.flag("with_replacement") ? 0 : 1;
  if (length == 0) return full({0}, cast(x.dtype(), 0));
  const Tensor rising = compute(Shape(length, x.size(0)), [&](const Index& i) {
    Expr holds = true;
    for (int64_t k = 1; k < length; ++k) holds = holds && i[k - 1] + gap <= i[k];
    return holds;
  });
  return take_along(x, 0, nonzero_rows(b, rising));
}

Tensor count_into(Builder& b, const Expr& bins, const Tensor& positions, const Tensor& weights) {
  const Tensor terms = widen(broadcast_to(b, weights, positions.shape()));
  return cast(weights.dtype(), b.emit(Scatter{Combiner::Sum},
                                      {full({bins}, cast(terms.dtype(), 0)), positions, terms}));
}

Results bincount(Builder& b, Args& args) {
  const Tensor x = cast(DType::I64, args.tensor("self"));
  const Expr bins =
      max(max(b.item(reduce(Combiner::Max, x, {0})), -1) + 1, args.number("minlength", 0));
  const Tensor weights = args.has("weights") ? with_shape(b, args.tensor("weights"), x.shape())
                                             : full({}, cast(DType::I64, 1));
  const bool widens = args.has("weights") && weights.dtype() != DType::F32;
  return count_into(b, bins, checked_positions(b, x, bins),
                    widens ? cast(DType::F64, weights) : weights);
}

/// The range of a histogram: `given`, or the data's range if none is given. A range of zero width
/// is widened by `margin` on each side.
std::pair<Expr, Expr> outer_edges(Builder& b, const Tensor& x, const Exprs& given, double margin) {
  const auto extreme = [&](Combiner combiner, int fallback) {
    return select(x.size(0) > 0, b.emit(reduce(combiner, x, {0}))({0}), fallback);
  };
  const Expr lo = given.empty() ? extreme(Combiner::Min, 0) : cast(x.dtype(), given[0]);
  const Expr hi = given.empty() ? extreme(Combiner::Max, 1) : cast(x.dtype(), given.at(1));
  check_all(b, Tensor({}, !is_inf(lo - hi) && lo <= hi),
            "the range of the histogram is not finite");
  return {select(eq(lo, hi), lo - margin, lo), select(eq(lo, hi), hi + margin, hi)};
}

Results histc(Builder& b, Args& args) {
  const Tensor given = flattened(args.tensor("self")),
               x = widen(cast(floating(given.dtype()), given));
  const Exprs range{args.real("min", 0), args.real("max", 0)};
  const Expr bins = args.number("bins", 100);
  const auto [lo, hi] = outer_edges(b, x, range[0] == range[1] ? Exprs() : range, 1);
  const auto rounded = [&](const Expr& e) { return widen(cast(floating(given.dtype()), e)); };
  const Expr& e = x.element();
  const Expr bin =
      min(cast(DType::I64, rounded(rounded(rounded(e - lo) * as(e, bins)) / rounded(hi - lo))),
          cast(DType::I64, bins - 1));
  return count_into(b, bins, Tensor(x.shape(), select(lo <= e && e <= hi, bin, -1)),
                    full({}, cast(given.dtype(), 1)));
}

/// The counts, and then the edges along each column of `points`.
Tensors histogram_of(Builder& b, Args& args, const Tensor& points,
                     const std::function<Arg(int64_t)>& bins_of) {
  const Exprs range = args.numbers("range");
  Tensors edges;
  Shape shape;
  Expr offset = cast(DType::I64, 0), inside = true;
  for (int64_t axis = 0; axis < constant(points.size(1)); ++axis) {
    const Tensor x = b.emit(pick(points, 1, axis));
    const Arg bins = bins_of(axis);
    if (const auto* count = bins.as<Expr>()) {
      const auto [lo, hi] =
          outer_edges(b, x, range.empty() ? range : part(range, 2 * axis, 2 * axis + 2), 0.5);
      edges.push_back(b.emit(convert_as("linspace", b,
                                        {{"start", {Tensor({}, lo)}},
                                         {"end", {Tensor({}, hi)}},
                                         {"steps", {*count + 1}},
                                         {"dtype", {x.dtype()}}})
                                 .tensor()));
    } else {
      edges.push_back(*bins.as<Tensor>());
    }
    const Expr &count = shape.emplace_back(edges.back().size(0) - 1),
               last = cast(DType::I64, count - 1);
    const Tensor above =
        convert_as("bucketize", b,
                   {{"self", {x}}, {"boundaries", {edges.back()}}, {"right", {Expr(true)}}})
            .tensor();
    offset = offset * (last + 1) + min(b.emit(above).element() - 1, last);
    inside = inside && edges.back()({0}) <= x.element() && x.element() <= edges.back()({count});
  }
  const Tensor weights =
      args.has("weight") ? flattened(args.tensor("weight")) : full({}, cast(points.dtype(), 1));
  Tensor counts = reshape(count_into(b, element_count(shape),
                                     Tensor({points.size(0)}, select(inside, offset, -1)), weights),
                          shape);
  if (args.flag("density")) {
    const Tensor total = b.emit(reduce(Combiner::Sum, counts, every_axis(counts)));
    counts = compute(shape, [&](const Index& i) {
      Expr density = counts(i) / total(i);
      for (size_t axis = 0; axis < i.size(); ++axis) {
        density = density / (edges[axis]({i[axis] + 1}) - edges[axis]({i[axis]}));
      }
      return density;
    });
  }
  return joined({counts}, edges);
}

Results histogram(Builder& b, Args& args) {
  const Arg bins =
      args.is_tensor("bins") ? Arg{args.tensor("bins")} : Arg{args.number("bins", 100)};
  return histogram_of(b, args, unsqueeze(flattened(args.tensor("self")), 1),
                      [&](int64_t) -> const Arg& { return bins; });
}

Results histogramdd(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const int64_t axes = args.result_count() - 1;
  const Tensor points = view_as(b, x, {element_count(without(x.shape(), x.rank() - 1)), axes});
  return histogram_of(b, args, points, [&](int64_t axis) {
    return args.overload() == "TensorList_bins" ? Arg{args.tensors("bins").at(axis)}
                                                : Arg{Expr(args.per_axis("bins", axes)[axis])};
  });
}

}  // namespace

Converters selections() {
  return {
      {"nonzero argwhere",
       [](Builder& b, Args& args) { return nonzero_rows(b, args.tensor("self")); }},
      {"nonzero_numpy",
       [](Builder& b, Args& args) {
         return true_coordinates(b, at_least(1, args.tensor("self")));
       }},
      {"nonzero_static", nonzero_static},
      {"masked_select", masked_select},
      {"repeat_interleave", repeat_interleave},
      {"_unique _unique2 unique_dim", unique(false)},
      {"unique_consecutive unique_dim_consecutive", unique(true)},
      {"combinations", combinations},
      {"bincount", bincount},
      {"histc", histc},
      {"histogram", histogram},
      {"histogramdd", histogramdd},
  };
}

}  // namespace flambeau::aten
