// Distances between points.
#include "frontend/aten/families.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"
#include "frontend/aten/support/statistics.h"

namespace flambeau::aten {
namespace {

Tensor difference(Builder& b, const Tensor& x, const Tensor& y, double offset = 0) {
  // Integers are subtracted in their own type, where they may wrap around.
  const Tensor apart = elementwise(b, {x, y}, widened(result_type({x, y})),
                                   [](const Exprs& e) { return e[0] - e[1]; });
  return cast(floating(result_type({x, y})),
              elementwise(b, {apart}, Floating, [&](const Exprs& e) { return e[0] + offset; }));
}

Tensor distance(const Tensor& offsets, const Ints& axes, double p) {
  return cast(real_type(offsets.dtype()), vector_norm(offsets, axes, p));
}

Results dist(Builder& b, Args& args) {
  const Tensor offsets = difference(b, args.tensor("self"), args.tensor("other"));
  return reshape(distance(offsets, every_axis(offsets), args.real("p", 2)), {});
}

Results pairwise_distance(Builder& b, Args& args) {
  const Tensor offsets =
      difference(b, args.tensor("x1"), args.tensor("x2"), args.real("eps", 1e-6));
  const Ints last = sequence(std::max<int64_t>(offsets.rank() - 1, 0), offsets.rank());
  return keep_or_drop(args, distance(offsets, last, args.real("p", 2)), last);
}

Tensor all_distances(Builder& b, const Tensor& x, const Tensor& y, double p) {
  const Tensor offsets = difference(b, unsqueeze(x, x.rank() - 1), unsqueeze(y, y.rank() - 2));
  return squeeze(distance(offsets, {offsets.rank() - 1}, p), {offsets.rank() - 1});
}

/// Uses |x|^2 + |y|^2 - 2 x.y, for operands [batch, points, depth]. That loses precision where two
/// points are close relative to their norms, so each run of kRun results that has such a pair is
/// also computed directly.
Tensor euclidean_distances(Builder& b, const Tensor& x, const Tensor& y) {
  constexpr int64_t kRun = 32;
  constexpr double kLeastShare = 0.125, kSmallestNorm = 1e-30;
  const auto norms = [&](const Tensor& t) { return b.emit(sum(transform(t, square), {2})); };
  const Tensor of_x = norms(x), of_y = norms(y), products = b.emit(Matmul{true}, {x, y});
  const Shape& shape = products.shape();
  const Shape runs = with(shape, 2, ceil_div(shape[2], kRun));
  const Tensor quick = b.emit(compute(shape, [&](const Index& i) {
    const Expr both = of_x(i) + of_y({i[0], i[2], 0}), squared = fma(products(i), -2, both);
    const Expr is_sound =
        squared > both * kLeastShare && both > kSmallestNorm && squared < INFINITY;
    return select(is_sound, sqrt(squared), -1);
  }));
  const Tensor unsound = true_offsets(
      b, compute(runs, [&](const Index& i) {
        return reduce_over(Combiner::Min, {min(shape[2] - i[2] * kRun, kRun)}, [&](const Index& k) {
                 return quick(with(i, 2, i[2] * kRun + k[0]));
               }) < 0;
      }));
  const Shape mended{unsound.size(0), kRun};
  const auto pair = [&](const Index& i) {
    const Index run = unflatten(max(as_index(unsound({i[0]})), 0), runs);
    return with(run, 2, min(run[2] * kRun + i[1], shape[2] - 1));
  };
  const Tensor offsets = compute(mended, [&](const Index& i) {
    return select(quick(pair(i)) < 0, cast(DType::I64, flatten(pair(i), shape)), -1);
  });
  const Tensor apart = compute(joined(mended, {x.size(2)}), [&](const Index& i) {
    const Index at = pair(i);
    return x({at[0], at[1], i[2]}) - y({at[0], at[2], i[2]});
  });
  return b.emit(Scatter(), {quick, offsets, squeeze(distance(apart, {2}, 2), {2})});
}

Results cdist(Builder& b, Args& args) {
  constexpr int64_t kShallowestProduct = 32;
  args.ignore("compute_mode");  // It only trades accuracy for speed.
  const Tensor x = args.tensor("x1"), y = args.tensor("x2");
  const double p = args.real("p", 2);
  if (p != 2 || is_half(x.dtype()) || !proved(x.size(-1) >= kShallowestProduct)) {
    return all_distances(b, x, y, p);
  }
  const Shape batch = broadcast_shape(b, {batch_of(x), batch_of(y)});
  const auto in_batch = [&](const Tensor& t) {
    return reshape(broadcast_batch(b, t, batch), {element_count(batch), t.size(-2), t.size(-1)});
  };
  return reshape(euclidean_distances(b, in_batch(x), in_batch(y)),
                 joined(batch, {x.size(-2), y.size(-2)}));
}

Results pdist(Builder& b, Args& args) {
  const Tensor x = args.tensor("self"), all = b.emit(all_distances(b, x, x, args.real("p", 2)));
  return take_along(
      flattened(all), 0,
      true_offsets(b, compute(all.shape(), [](const Index& i) { return i[0] < i[1]; })));
}

Results cosine_similarity(Builder& b, Args& args) {
  const Tensors in = broadcast(b, promoted({args.tensor("x1"), args.tensor("x2")}));
  const Ints axes = in[0].rank() == 0 ? Ints() : Ints{args.axis("dim", in[0].rank(), 1)};
  args.ignore("dim");
  const Tensors units = mapped(in, [&](const Tensor& x) {
    return zip(b, {widen(x), b.emit(vector_norm(x, axes, 2))},
               [&](const Exprs& e) { return e[0] / max(e[1], args.real("eps", 1e-8)); });
  });
  return cast(in[0].dtype(),
              squeeze(sum(zip(b, units, [](const Exprs& e) { return e[0] * e[1]; }), axes), axes));
}

}  // namespace

Converters distances() {
  return {
      {"dist", dist},
      {"pairwise_distance", pairwise_distance},
      {"cdist _cdist_forward", cdist},
      {"pdist _pdist_forward", pdist},
      {"cosine_similarity", cosine_similarity},
  };
}

}  // namespace flambeau::aten
