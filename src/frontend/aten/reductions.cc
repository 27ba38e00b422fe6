// Sums, extremes, moments and norms.
#include "frontend/aten/families.h"
#include "frontend/aten/support/factorise.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"
#include "frontend/aten/support/statistics.h"

namespace flambeau::aten {
namespace {

using Reduction = std::function<Tensor(const Tensor&, const Ints&)>;

Tensor over_axes(Args& args, const Tensor& x, DType dtype, const Reduction& reduction) {
  const Ints axes = args.axes("dim", x.rank());
  return cast(dtype, keep_or_drop(args, reduction(x, axes), axes));
}

Convert accumulating(const Reduction& reduction) {
  return [=](Builder&, Args& args) {
    return over_axes(args, accumulated(args), accumulated(args).dtype(), reduction);
  };
}

Tensor product_over(const Tensor& x, const Ints& axes) {
  return reduce(Combiner::Product, widen(x), axes);
}

Tensor nan_sum(const Tensor& x, const Ints& axes) {
  return sum(transform(widen(x), [](const Expr& e) { return select(is_nan(e), 0, e); }), axes);
}

Tensor nan_mean(const Tensor& x, const Ints& axes) {
  const Tensor total = nan_sum(x, axes),
               count =
                   sum(transform(widen(x), [](const Expr& e) { return as(e, !is_nan(e)); }), axes);
  return {total.shape(), total.element() / count.element()};
}

Results mean_of(Builder& /*b*/, Args& args) {
  const DType dtype = accumulated(args).dtype();  // A half type only rounds the result.
  return over_axes(args, converted(widened(dtype), args.tensor("self")), dtype, mean);
}

Results sum_to_size(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const Shape shape = args.numbers("size"),
              padded = joined(Shape(x.rank() - std::ssize(shape), 1), shape);
  // PyTorch widens an integer only if it sums, and it always sums to an empty shape.
  if (shape == x.shape()) return shape.empty() ? accumulated(args) : x;
  Ints axes = every_axis(x);
  std::erase_if(axes, [&](int64_t axis) { return !padded[axis].is(1); });
  return view_as(b, cast(accumulated(args).dtype(), sum(accumulated(args), axes)), shape);
}

Results count_nonzero(Builder& /*b*/, Args& args) {
  return over_axes(args, cast(DType::I64, cast(DType::Bool, args.tensor("self"))), DType::I64, sum);
}

Convert quantifier(Combiner combiner) {
  return [=](Builder&, Args& args) {
    const Tensor x = args.tensor("self");
    const Ints axes =
        args.has("dim") && args.integers("dim").empty() ? Ints() : args.axes("dim", x.rank());
    return cast(x.dtype() == DType::U8 ? x.dtype() : DType::Bool,
                keep_or_drop(args, reduce(combiner, cast(DType::Bool, x), axes), axes));
  };
}

Tensor extreme(Builder& b, Combiner combiner, const Tensor& x, const Ints& axes) {
  b.assume(element_count(picked(x.shape(), axes)) > 0, "there is no extreme of no elements");
  return reduce(combiner, widen(x), axes);
}

Tensor extreme_of(Builder& b, Args& args, Combiner combiner) {
  const Tensor x = args.tensor("self");
  return over_axes(args, x, x.dtype(), [&](const Tensor& t, const Ints& axes) {
    return extreme(b, combiner, t, axes);
  });
}

/// The first row-major index of the minimum or maximum. NaN counts as the extreme.
Tensor place_of_extreme(Builder& b, Args& args, Combiner combiner) {
  const auto first_place = [&](const Tensor& x, const Ints& axes) {
    const Tensor peak = extreme(b, combiner, x, axes);
    const Tensor places = compute(x.shape(), [&](const Index& i) {
      const Expr place = cast(DType::I64, flatten(picked(i, axes), picked(x.shape(), axes)));
      return select(eq(x(i), peak(i)) || is_nan(x(i)), place, INT64_MAX);
    });
    return reduce(Combiner::Min, places, axes);
  };
  return over_axes(args, widen(args.tensor("self")), DType::I64, first_place);
}

Convert min_or_max(Combiner combiner) {
  return [=](Builder& b, Args& args) -> Results {
    if (args.has("other")) return binary(Common, std::bind_front(combine, combiner))(b, args);
    if (!args.has("dim")) return extreme_of(b, args, combiner);
    return Tensors{extreme_of(b, args, combiner), place_of_extreme(b, args, combiner)};
  };
}

Convert moments(bool root, bool with_mean) {
  return [=](Builder&, Args& args) {
    const Tensor x = args.tensor("self");
    const double correction = args.real("correction", args.flag("unbiased", true) ? 1 : 0);
    const DType dtype = args.result_dtype(real_type(x.dtype()));
    Tensors results{over_axes(args, x, dtype, [&](const Tensor& t, const Ints& axes) {
      return transform(variance(t, axes, correction),
                       [&](const Expr& e) { return root ? sqrt(e) : e; });
    })};
    if (with_mean) results.push_back(over_axes(args, x, x.dtype(), mean));
    return results;
  };
}

Results log_sum_exp(Builder& /*b*/, Args& args) {
  const Tensor given = args.tensor("self");
  const DType dtype = args.result_dtype(floating(given.dtype()));
  return over_axes(args, cast(widened(dtype), given), dtype, [](const Tensor& x, const Ints& axes) {
    const Tensor peak = transform(reduce(Combiner::Max, transform(x, real), axes),
                                  [](const Expr& e) { return select(is_inf(e), 0, e); });
    const Tensor total =
        sum(compute(x.shape(), [&](const Index& i) { return exp(x(i) - peak(i)); }), axes);
    return Tensor(total.shape(), log(total.element()) + peak.element());
  });
}

/// The norm of a complex tensor is real, so a real `out=` only sets the precision.
Tensor measured(Args& args) {
  const Tensor x = args.tensor("self"), y = accumulated(args);
  return is_complex(x.dtype()) ? cast(complex_type(y.dtype()), x) : y;
}

Tensor norm_with(Args& args, double p) {
  return over_axes(args, measured(args), real_type(measured(args).dtype()),
                   [&](const Tensor& x, const Ints& axes) { return vector_norm(x, axes, p); });
}

/// Without `p`, it is the nuclear norm: the sum of the singular values.
Tensor operator_norm(Builder& b, const Tensor& x, const Ints& axes, std::optional<double> p) {
  if (p && std::abs(*p) != 2) {
    const int64_t summed = std::isinf(*p) ? 1 : 0;
    return vector_norm(b.emit(vector_norm(x, {axes.at(summed)}, 1)), {axes.at(1 - summed)},
                       *p * INFINITY);
  }
  const Tensor values = svd(b, permute(x, joined(other_axes(axes, x.rank()), axes)), false)[1];
  return reshape(vector_norm(values, {values.rank() - 1}, p ? *p * INFINITY : 1),
                 with(x.shape(), axes, {1, 1}));
}

Results matrix_norm(Builder& b, Args& args) {
  const Tensor x = measured(args);
  const Ints axes =
      args.has("dim") ? args.ordered_axes("dim", x.rank()) : Ints{x.rank() - 2, x.rank() - 1};
  const bool is_named = !args.has("ord") || args.overload().find("str") != std::string::npos;
  const Tensor norm =
      is_named && args.text("ord", "fro") == "fro"
          ? vector_norm(x, axes, 2)
          : operator_norm(b, x, axes, is_named ? std::nullopt : std::optional(args.real("ord")));
  return cast(real_type(x.dtype()), keep_or_drop(args, norm, axes));
}

Results linalg_norm(Builder& b, Args& args) {
  const bool of_matrices =
      args.has("ord") && args.axes("dim", args.tensor("self").rank()).size() == 2;
  return of_matrices ? matrix_norm(b, args) : norm_with(args, args.real("ord", 2));
}

Results renormalise(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const double limit = args.real("maxnorm");
  const Tensor norms =
      b.emit(vector_norm(x, other_axes({args.axis("dim", x.rank())}, x.rank()), args.real("p")));
  return cast(x.dtype(), zip(b, {widen(x), norms}, [&](const Exprs& e) {
                return e[0] * select(e[1] > limit, limit / (e[1] + 1e-7), 1);
              }));
}

Results trace(Builder& /*b*/, Args& args) {
  const Tensor x = accumulated(args);
  return cast(x.dtype(), reshape(sum(diagonal(x, 0, 0, 1), {0}), {}));
}

}  // namespace

Converters reductions() {
  using enum Combiner;
  return {
      {"sum", accumulating(sum)},
      {"nansum", accumulating(nan_sum)},
      {"prod", accumulating(product_over)},
      {"mean", mean_of},
      {"nanmean", accumulating(nan_mean)},
      {"sum_to_size", sum_to_size},
      {"trace", trace},
      {"count_nonzero", count_nonzero},
      {"any _is_any_true", quantifier(Max)},
      {"all _is_all_true", quantifier(Min)},
      {"max", min_or_max(Max)},
      {"min", min_or_max(Min)},
      {"amax", [](Builder& b, Args& args) { return extreme_of(b, args, Max); }},
      {"amin", [](Builder& b, Args& args) { return extreme_of(b, args, Min); }},
      {"aminmax",
       [](Builder& b, Args& args) {
         return Tensors{extreme_of(b, args, Min), extreme_of(b, args, Max)};
       }},
      {"argmax", [](Builder& b, Args& args) { return place_of_extreme(b, args, Max); }},
      {"argmin", [](Builder& b, Args& args) { return place_of_extreme(b, args, Min); }},
      {"var", moments(false, false)},
      {"std", moments(true, false)},
      {"var_mean", moments(false, true)},
      {"std_mean", moments(true, true)},
      {"logsumexp special_logsumexp", log_sum_exp},
      {"norm frobenius_norm",
       [](Builder&, Args& args) { return norm_with(args, args.real("p", 2)); }},
      {"linalg_vector_norm",
       [](Builder&, Args& args) { return norm_with(args, args.real("ord", 2)); }},
      {"linalg_matrix_norm", matrix_norm},
      {"nuclear_norm",
       [](Builder& b, Args& args) {
         const Tensor x = args.tensor("self");
         const Ints axes = args.axes("dim", x.rank());
         return cast(real_type(x.dtype()), keep_or_drop(args, operator_norm(b, x, axes, {}), axes));
       }},
      {"linalg_norm", linalg_norm},
      {"renorm", renormalise},
  };
}

}  // namespace flambeau::aten
