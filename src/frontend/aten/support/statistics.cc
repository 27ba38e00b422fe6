#include "frontend/aten/support/statistics.h"

#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"

namespace flambeau::aten {
Tensor sum(const Tensor& x, const Ints& axes) { return reduce(Combiner::Sum, widen(x), axes); }

// Two passes, since E[x^2] - E[x]^2 cancels when the mean is large.
Tensor variance(const Tensor& x, const Ints& axes, double correction) {
  const Tensor centre = wide_mean(x, axes);
  const Tensor squares = compute(
      x.shape(), [&](const Index& i) { return norm(cast(centre.dtype(), x(i)) - centre(i)); });
  const Expr count = cast(DType::F64, element_count(picked(x.shape(), axes)));
  return transform(sum(squares, axes),
                   [&](const Expr& total) { return total / max(count - correction, 0); });
}

Tensor vector_norm(const Tensor& x, const Ints& axes, double p) {
  const Tensor sizes = transform(widen(x), abs);
  if (p == 0) return sum(cast(sizes.dtype(), cast(DType::Bool, x)), axes);
  if (std::isinf(p)) {
    return transform(reduce(p > 0 ? Combiner::Max : Combiner::Min, sizes, axes), relu);
  }
  if (element_count(picked(x.shape(), axes)).is(1)) return sizes;
  return transform(sum(transform(sizes, [&](const Expr& e) { return power(e, p); }), axes),
                   [&](const Expr& e) { return power(e, 1 / p); });
}

Tensor accumulated(Args& args) {
  const Tensor x = args.tensor("self");
  return converted(args.result_dtype(is_whole(x.dtype()) ? DType::I64 : x.dtype()), x);
}

Tensor keep_or_drop(Args& args, const Tensor& reduced, const Ints& axes) {
  return args.flag("keepdim") ? reduced : squeeze(reduced, axes);
}

}  // namespace flambeau::aten
