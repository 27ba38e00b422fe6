// Running totals, differences between neighbours, and reductions over segments.
#include "frontend/aten/families.h"
#include "frontend/aten/support/iteration.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"
#include "frontend/aten/support/statistics.h"
#include "loops/reduction.h"

namespace flambeau::aten {
namespace {

Tensor running(Builder& b, Combiner combiner, const Tensor& x, int64_t axis) {
  if (x.rank() == 0) return x;
  return cast(x.dtype(), b.emit(Scan{combiner, axis}, {widen(x)}));
}

Convert cumulative(Combiner combiner) {
  return [=](Builder& b, Args& args) {
    return running(b, combiner, accumulated(args), args.axis("dim", args.tensor("self").rank()));
  };
}

Convert running_extreme(Combiner combiner) {
  return [=](Builder& b, Args& args) {
    const Tensor given = args.tensor("self"), x = at_least(1, given);
    const int64_t axis = args.axis("dim", x.rank());
    const Tensor values = running(b, combiner, x, axis);
    const Tensor records = compute(x.shape(), [&](const Index& i) {
      return cast(DType::I64,
                  select(eq(widen(x(i)), widen(values(i))) || is_nan(widen(x(i))), i[axis], 0));
    });
    return Tensors{reshape(values, given.shape()),
                   reshape(running(b, Combiner::Max, records, axis), given.shape())};
  };
}

Results running_log_sum_exp(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const int64_t axis = args.axis("dim", x.rank());
  if (x.rank() == 0 || x.size(axis).is(0)) return x;
  const Tensor start = full(without(x.shape(), axis), cast(DType::F64, -INFINITY));
  const Tensors results = scan_loop(
      b, x.size(axis), {start}, [&](Builder& body, const Expr& step, const Tensors& total) {
        const Tensor next = body.emit(
            convert_as("logaddexp", body,
                       {{"self", {total[0]}}, {"other", {cast(DType::F64, pick(x, axis, step))}}})
                .tensor());
        return Tensors{next, cast(x.dtype(), next)};
      });
  return move_axis(results[1], 0, axis);
}

/// `function(earlier, later)` of each two neighbours.
Tensor of_neighbours(Builder& b, const Tensor& x, int64_t axis, const Binary& function) {
  const Expr length = max(x.size(axis) - 1, 0);
  return b.emit(elementwise(b, {slice(x, axis, 0, length), slice(x, axis, 1, length)}, x.dtype(),
                            [&](const Exprs& e) { return function(e[0], e[1]); }));
}

Tensor steps_of(Builder& b, const Tensor& x, int64_t axis) {
  return of_neighbours(b, x, axis,
                       [](const Expr& earlier, const Expr& later) { return later - earlier; });
}

Results diff(Builder& b, Args& args) {
  const int64_t order = args.integer("n", 1),
                axis = args.axis("dim", args.tensor("self").rank(), -1);
  Tensors parts;
  for (const char* name : {"prepend", "self", "append"}) {
    if (args.has(name)) parts.push_back(args.tensor(name));
  }
  Tensor x = order == 0 ? args.tensor("self") : join_along(b, promoted(parts), axis);
  for (int64_t k = 0; k < order; ++k) x = steps_of(b, x, axis);
  return x;
}

/// The trapezoidal rule for steps of one: the sum, less half of each end.
Tensor area_under(const Tensor& y, int64_t axis) {
  const Tensor wide = widen(y), total = sum(cast(floating(y.dtype()), y), {axis});
  return compute(total.shape(), [&](const Index& i) {
    const Expr ends =
        read_or(wide, with(i, axis, 0), 0) + read_or(wide, with(i, axis, y.size(axis) - 1), 0);
    return total(i) - as(total(i), ends) / 2;
  });
}

/// The steps are PyTorch's, so that small integers wrap around in the same places.
Convert trapezoid(bool cumulative) {
  return [=](Builder& b, Args& args) {
    const Tensor y = args.tensor("y");
    const int64_t axis = args.axis("dim", y.rank(), -1);
    const auto product = [](const Exprs& e) { return e[0] * e[1]; };
    Operand widths(args.number("dx", 1));
    const std::optional<Tensor> x = args.optional_tensor("x");
    if (x) {
      widths =
          steps_of(b, x->rank() == 1 ? along(*x, axis, y.rank()) : at_least(y.rank(), *x), axis);
    } else if (!cumulative) {
      const Tensor area = b.emit(squeeze(area_under(y, axis), {axis}));
      return cast(floating(y.dtype()), elementwise(b, {area, widths}, area.dtype(), product));
    }
    const Tensor heights = of_neighbours(b, y, axis, std::plus());
    const Tensor areas =
        elementwise(b, {elementwise(b, {heights, widths}, x ? Common : Floating, product)},
                    Floating, [](const Exprs& e) { return e[0] / 2; });
    return cumulative ? running(b, Combiner::Sum, areas, axis)
                      : cast(areas.dtype(), squeeze(sum(areas, {axis}), {axis}));
  };
}

/// The slope at each point of the parabola through it and its neighbours. `place` gives a point's
/// coordinate.
Tensor slope(Builder& b, const Tensor& y, int64_t axis, const Unary& place, int64_t edge_order) {
  const Expr last = y.size(axis) - 1;
  b.assume(last >= edge_order, "too few points for this order at the edges");
  return compute(y.shape(), [&](const Index& i) {
    const auto secant = [&](const Expr& from, const Expr& to) {
      return (y(with(i, axis, to)) - y(with(i, axis, from))) / (place(to) - place(from));
    };
    const Expr &here = i[axis], middle = edge_order == 1 ? here : clamp(here, 1, last - 1);
    const Expr before = max(middle - 1, 0), after = min(middle + 1, last);
    const Expr curvature =
        (secant(middle, after) - secant(before, middle)) / (place(after) - place(before));
    const Expr parabola =
        secant(before, middle) + curvature * (2 * place(here) - place(before) - place(middle));
    return select(eq(after - before, 2), parabola, secant(before, after));
  });
}

Results gradient(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const Ints axes = args.has("dim") ? args.ordered_axes("dim", x.rank()) : every_axis(x);
  const Tensors places =
      args.overload().starts_with("tensor") ? args.tensors("spacing") : Tensors();
  const Exprs gaps = places.empty()
                         ? joined(args.numbers("spacing"), args.has("spacing") ? Exprs() : Exprs{1})
                         : Exprs();
  return mapped(sequence(0, std::ssize(axes)), [&](int64_t k) {
    const DType dtype =
        floating(places.empty() ? x.dtype() : promote(x.dtype(), places.at(k).dtype()));
    const auto place = [&](const Expr& i) {
      return cast(DType::F64,
                  places.empty()
                      ? cast(DType::F64, i) * cast(DType::F64, gaps.at(gaps.size() == 1 ? 0 : k))
                      : places[k]({i}));
    };
    return cast(dtype,
                slope(b, cast(DType::F64, x), axes[k], place, args.integer("edge_order", 1)));
  });
}

/// The positions from `begin(i)` up to `end(i)` along an axis, for each element `i` of a result.
struct Segments {
  Shape shape;
  Formula begin, end;

  /// A segment may have any length. It is taken in runs, so that only their sums need float64.
  Tensor reduce(Combiner combiner,
                const std::function<Expr(const Index&, const Expr&)>& term) const {
    return compute(shape, [&](const Index& i) {
      const Expr length = max(end(i) - begin(i), 0);
      return reduce_over(combiner, {ceil_div(length, kLongestSingleChain)}, [&](const Index& run) {
        const Expr first = run[0] * kLongestSingleChain;
        return reduce_over(combiner, {clamp(length - first, 0, kLongestSingleChain)},
                           [&](const Index& k) { return term(i, begin(i) + first + k[0]); });
      });
    });
  }
};

Results segment_reduce(Builder& b, Args& args) {
  args.ignore("unsafe");
  const Tensor x = widen(args.tensor("data"));
  const int64_t axis = args.axis("axis", x.rank(), 0);
  const Tensor given = args.has("offsets")
                           ? args.tensor("offsets")
                           : pad(b.emit(running(b, Combiner::Sum, args.tensor("lengths"), axis)),
                                 with(Exprs(axis + 1), axis, 1), Exprs(axis + 1), 0);
  const Shape shape = joined(part(x.shape(), 0, axis), {given.size(-1)});
  const Tensor offsets =
      b.emit(checked_positions(b, with_shape(b, given, shape), x.size(axis) + 1));
  check_all(b, transform(steps_of(b, offsets, axis), [](const Expr& n) { return n >= 0; }),
            "a segment has a negative length");
  if (!args.has("offsets") && !args.flag("unsafe")) {
    check_all(b,
              transform(pick(offsets, axis, offsets.size(axis) - 1),
                        [&](const Expr& end) { return eq(as_index(end), x.size(axis)); }),
              "the lengths do not add up to the size of the data");
  }
  const auto edge = [&](int64_t next) {
    return [&, next](const Index& i) {
      return as_index(offsets(joined(part(i, 0, axis), {i[axis] + next})));
    };
  };
  const Segments segments{with(x.shape(), axis, offsets.size(axis) - 1), edge(0), edge(1)};
  const std::string how = args.text("reduce");
  const Combiner combiner = how == "max" || how == "amax"   ? Combiner::Max
                            : how == "min" || how == "amin" ? Combiner::Min
                            : how == "prod"                 ? Combiner::Product
                                                            : Combiner::Sum;
  const Tensor totals = segments.reduce(
      combiner, [&](const Index& i, const Expr& k) { return read_clamped(x, with(i, axis, k)); });
  const Expr initial = cast(x.dtype(), args.number("initial", identity(combiner, x.dtype())));
  const Tensor results = compute(totals.shape(), [&](const Index& i) {
    const Expr total = combine(combiner, initial, totals(i));
    if (how != "mean") return total;
    return total / as(total, max(segments.end(i) - segments.begin(i), args.has("initial") ? 1 : 0));
  });
  return cast(args.tensor("data").dtype(), results);
}

Results embedding_bag(Builder& b, Args& args) {
  args.ignore("scale_grad_by_freq", "sparse");
  const Tensor weight = args.tensor("weight"),
               ids = checked_positions(b, args.tensor("indices"), weight.size(0));
  const Tensor offsets = checked_positions(b, args.tensor("offsets"), ids.size(0) + 1),
               rows = widen(take_along(weight, 0, ids));
  check_all(b, Tensor({}, eq(read_or(offsets, {0}, 0), 0)), "expected a first offset of 0");
  const Expr bags = offsets.size(0) - (args.flag("include_last_offset") ? 1 : 0),
             padding = args.number("padding_idx", -1);
  const Segments segments{{bags, weight.size(1)},
                          [&](const Index& i) { return max(as_index(offsets({i[0]})), 0); },
                          [&](const Index& i) {
                            return min(as_index(read_or(offsets, {i[0] + 1}, ids.size(0))),
                                       ids.size(0));
                          }};
  const auto counts = [&](const Expr& k) -> Expr {
    const bool counts_from_end = args.overload() == "padding_idx" && args.has("padding_idx");
    if (!counts_from_end && proved(padding < 0)) return true;
    return ne(as_index(ids({k})), counts_from_end ? from_end(padding, weight.size(0)) : padding);
  };
  const int64_t mode = args.integer("mode", 0);  // Sum, mean or max.
  const Combiner combiner = mode == 2 ? Combiner::Max : Combiner::Sum;
  const std::optional<Tensor> factors = args.optional_tensor("per_sample_weights");
  const Tensor sizes = b.emit(Segments{{bags}, segments.begin, segments.end}.reduce(
      Combiner::Sum, [&](const Index&, const Expr& k) { return cast(DType::I64, counts(k)); }));
  const Tensor totals = segments.reduce(combiner, [&](const Index& i, const Expr& k) {
    return select(counts(k), factors ? rows({k, i[1]}) * widen((*factors)({k})) : rows({k, i[1]}),
                  identity(combiner, rows.dtype()));
  });
  const Expr size = cast(rows.dtype(), sizes.element()), &total = totals.element();
  return cast(weight.dtype(),
              Tensor(totals.shape(),
                     mode == 0 ? total : select(eq(size, 0), 0, mode == 1 ? total / size : total)));
}

}  // namespace

Converters scans() {
  return {
      {"cumsum", cumulative(Combiner::Sum)},
      {"cumprod", cumulative(Combiner::Product)},
      {"cummax", running_extreme(Combiner::Max)},
      {"cummin", running_extreme(Combiner::Min)},
      {"logcumsumexp", running_log_sum_exp},
      {"diff", diff},
      {"trapezoid trapz", trapezoid(false)},
      {"cumulative_trapezoid", trapezoid(true)},
      {"gradient", gradient},
      {"segment_reduce", segment_reduce},
      {"embedding_bag _embedding_bag _embedding_bag_forward_only", embedding_bag},
  };
}

}  // namespace flambeau::aten
