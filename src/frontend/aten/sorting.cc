// Sorts, and the order statistics that follow from one.
#include "frontend/aten/families.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"
#include "frontend/aten/support/statistics.h"

namespace flambeau::aten {
namespace {

/// The argument `self`, sorted along the argument `dim`, or flat.
class Sorted {
 public:
  Sorted(Builder& b, Args& args, std::optional<int64_t> default_axis, bool descending = false)
      : b_(b),
        args_(args),
        given_(args.tensor("self")),
        whole_(given_.rank() == 0 || !(default_axis || args.has("dim"))),
        x_(whole_ ? flattened(given_) : given_),
        axis_(args.axis("dim", x_.rank(), default_axis.value_or(0))),
        descending_(descending) {
    args.ignore("stable");
  }

  const Expr& length() const { return x_.size(axis_); }
  int64_t axis() const { return axis_; }
  Tensor order() const { return b_.emit(Argsort{axis_, descending_}, {x_}); }
  Tensor values() const { return gather_along(x_, axis_, order()); }
  /// How many elements of each row are not NaN.
  Tensor numbers() const {
    return sum(transform(widen(x_), [](const Expr& e) { return cast(DType::I64, !is_nan(e)); }),
               {axis_});
  }

  Tensor top(const Expr& count) const {
    return window(full({}, cast(DType::I64, 0)), count, /*is_top_k=*/true);
  }

  /// The values at some positions in each row, and those positions.
  Tensors with_values(const Tensor& positions) const {
    const Tensors both{gather_along(x_, axis_, positions), positions};
    return given_.rank() == 0 ? mapped(both, [](const Tensor& t) { return reshape(t, {}); }) : both;
  }

  /// The value and index of the element with the given rank in each row.
  Tensors at(const Tensor& ranks) const { return taken(window(ranks, 1)); }
  /// The value at one position in each row, and that position.
  Tensors taken(const Tensor& positions) const {
    return {reduced(gather_along(x_, axis_, positions)), reduced(positions)};
  }

  Tensor reduced(const Tensor& t) const {
    if (!whole_) return keep_or_drop(args_, t, {axis_});
    return keep_or_drop(args_, reshape(t, Shape(given_.rank(), 1)), every_axis(given_));
  }

 private:
  Tensor window(const Tensor& ranks, const Expr& count, bool is_top_k = false) const {
    return b_.emit(Argsort{axis_, descending_, count, is_top_k},
                   {x_, expand(ranks, with(x_.shape(), axis_, 1))});
  }

  Builder& b_;
  Args& args_;
  Tensor given_;
  bool whole_;
  Tensor x_;
  int64_t axis_;
  bool descending_;
};

Tensors sort_along(Builder& b, Args& args, int64_t default_axis) {
  const Sorted sorted(b, args, default_axis, args.flag("descending"));
  return sorted.with_values(sorted.order());
}

Results top_k(Builder& b, Args& args) {
  args.ignore("sorted");
  const Sorted sorted(b, args, -1, args.flag("largest", true));
  const Expr k = args.number("k");
  b.assume(0 <= k && k <= sorted.length(), "cannot take {} of {} elements", {k, sorted.length()});
  return sorted.with_values(sorted.top(k));
}

Results kth_value(Builder& b, Args& args) {
  const Sorted sorted(b, args, -1);
  const Expr k = args.number("k");
  b.assume(1 <= k && k <= sorted.length(), "there is no element {} of {}", {k, sorted.length()});
  return sorted.at(full({}, cast(DType::I64, k - 1)));
}

Convert median(bool skips_nan) {
  return [=](Builder& b, Args& args) {
    const Sorted sorted(b, args, std::nullopt);
    const Expr length = cast(DType::I64, sorted.length());
    b.assume(sorted.length() > 0, "there is no median of no elements");
    // NaN sorts last, so the first NaN has the rank `numbers`.
    return sorted.at(b.emit(transform(sorted.numbers(), [&](const Expr& numbers) {
      return select(skips_nan || eq(numbers, length), max(numbers - 1, 0) / 2, numbers);
    })));
  };
}

// Takes the last element of the first longest run of equal sorted values.
Results mode(Builder& b, Args& args) {
  const Sorted sorted(b, args, -1);
  const int64_t axis = sorted.axis();
  const Tensor x = widen(b.emit(sorted.values()));
  const Tensor ranks =
      compute(x.shape(), [&](const Index& i) { return cast(DType::I64, i[axis]); });
  const Tensor starts =
      b.emit(Scan{Combiner::Max, axis}, {compute(x.shape(), [&](const Index& i) {
               return select(eq(x(i), x(with(i, axis, max(i[axis] - 1, 0)))), 0, ranks(i));
             })});
  const Tensor lengths(x.shape(), ranks.element() - starts.element());
  const Tensor end =
      b.emit(convert_as("argmax", b,
                        {{"self", {lengths}}, {"dim", {Expr(axis)}}, {"keepdim", {Expr(true)}}})
                 .tensor());
  return sorted.taken(gather_along(sorted.order(), axis, end));
}

Convert quantile(bool skips_nan) {
  return [=](Builder& b, Args& args) {
    const Sorted sorted(b, args, std::nullopt);
    b.assume(sorted.length() > 0, "there is no quantile of no elements");
    const Tensor x = b.emit(sorted.values()), numbers = b.emit(sorted.numbers()),
                 shares = cast(x.dtype(), args.operand("q").tensor);
    check_all(b, transform(shares, [](const Expr& q) { return q >= 0 && q <= 1; }),
              "a quantile must lie between 0 and 1");
    const std::string how = args.text("interpolation", "linear");
    const Shape rest = sorted.reduced(numbers).shape();
    return compute(joined(shares.shape(), rest), [&](const Index& index) {
      const Index i = reshape_index(part(index, shares.rank()), rest, numbers.shape());
      const Expr rank =
          shares(part(index, 0, shares.rank())) * cast(x.dtype(), max(numbers(i) - 1, 0));
      const auto at = [&](const Expr& whole) {
        return read_clamped(x, with(i, sorted.axis(), as_index(whole)));
      };
      const Expr low = at(floor(rank)), high = at(ceil(rank)),
                 weight = how == "midpoint" ? as(rank, 0.5) : rank - floor(rank);
      const Expr between =
          select(weight < 0.5, low + weight * (high - low), high - (high - low) * (1 - weight));
      const Expr value = how == "lower"     ? low
                         : how == "higher"  ? high
                         : how == "nearest" ? at(round(rank))
                                            : between;
      return select(skips_nan || eq(as_index(numbers(i)), sorted.length()), value, NAN);
    });
  };
}

}  // namespace

Converters sorting() {
  return {
      {"sort", [](Builder& b, Args& args) { return sort_along(b, args, -1); }},
      {"argsort", [](Builder& b, Args& args) { return sort_along(b, args, -1)[1]; }},
      {"msort", [](Builder& b, Args& args) { return sort_along(b, args, 0)[0]; }},
      {"topk", top_k},
      {"kthvalue", kth_value},
      {"median", median(false)},
      {"nanmedian", median(true)},
      {"mode", mode},
      {"quantile", quantile(false)},
      {"nanquantile", quantile(true)},
  };
}

}  // namespace flambeau::aten
