#include "graph/ops/attention.h"

#include <cmath>

#include "expr/traverse.h"

namespace flambeau {
namespace {

/// Whether `e` is `product` times a factor whose magnitude is at most `most`.
Expr is_multiple(const Expr& e, const Expr& product, const Expr& most) {
  if (e == product) return most >= 1;
  if (e.kind() != Kind::Mul && e.kind() != Kind::Div) return false;
  const bool is_first = depends_on(e.arg(0), product);
  const Expr &inner = e.arg(is_first ? 0 : 1), &other = e.arg(is_first ? 1 : 0);
  if (depends_on(other, product) || (e.kind() == Kind::Div && !is_first)) return false;
  const Expr factor = e.kind() == Kind::Div ? 1 / abs(other) : abs(other);
  return is_multiple(inner, product, most / max(factor, 1));
}

Expr is_minus_infinity(const Expr& score, const Expr& product) {
  constexpr double kLargestFactor = 0x1p24;  // Such a multiple of a product is still finite.
  if (!depends_on(score, product)) return eq(score, -INFINITY);
  const auto side = [&](size_t i) { return is_minus_infinity(score.arg(i), product); };
  const auto is_finite = [&](size_t i) {
    return is_multiple(score.arg(i), product, cast(product.type(), kLargestFactor));
  };
  if (score.kind() == Kind::Select && !depends_on(score.arg(0), product)) {
    return (score.arg(0) && side(1)) || (!score.arg(0) && side(2));
  }
  if (score.kind() != Kind::Add) return false;
  return (side(0) && is_finite(1)) || (side(1) && is_finite(0));
}

}  // namespace

TensorType Attention::infer(Operands& in) const {
  in.require_count(3, has_formula() ? std::max<int64_t>(in.count(), 3) : 4);
  for (const TensorType& x : in.types()) require(x.rank() == 4, "expected four axes, got ", x);
  require_floating(in[kQuery]);
  require(is_float(scale.type()), "the scale must be a float");
  const DType dtype = in[kQuery].dtype;
  const Shape &query = in[kQuery].shape, &key = in[kKey].shape;
  const Expr& width = in[kValue].shape[3];
  in.assume_type(kKey, "key", {dtype, {query[0], key[1], key[2], query[3]}});
  in.assume_type(kValue, "value", {dtype, {query[0], key[1], key[2], width}});
  in.assume(eq(query[2] % key[2], 0), query[2], " heads cannot share ", key[2], " keys");
  Exprs known{placeholder(0, widened(dtype))};
  for (const int64_t i : sequence(kMask, in.count())) {
    in.assume_type(
        i, "mask",
        {has_formula() ? in[i].dtype : widened(dtype), {query[0], query[2], query[1], key[1]}});
    known.push_back(placeholder(i, in[i].dtype));
  }
  const auto is_known = [&](const Expr& read) { return contains(known, read); };
  require(!has_formula() || (formula.type() == widened(dtype) &&
                             std::ranges::all_of(nodes_of(formula, Kind::Load), is_known)),
          formula, " is not a score over these operands");
  return {widened(dtype), with(query, 3, width)};
}

Expr Attention::key_head(const Tensors& in, const Expr& head) {
  return head / (in[kQuery].size(2) / in[kKey].size(2));
}

Expr Attention::score(const Tensors& in, const Index& at, const Expr& product) const {
  Expr scaled = product * cast(product.type(), scale);
  if (has_formula()) {
    ExprMap elements{{placeholder(0, product.type()), scaled}};
    for (const int64_t i : sequence(kMask, std::ssize(in))) {
      elements.emplace(placeholder(i, in[i].dtype()), in[i](at));
    }
    scaled = substitute(formula, elements);
  } else if (in.size() > kMask) {
    scaled = scaled + in[kMask](at);
  }
  return causal ? select(at[3] <= at[2], scaled, -INFINITY) : scaled;
}

Expr Attention::hides(const Tensors& in, const Index& at) const {
  const Expr product = variable("product", widened(in[kQuery].dtype()));
  return is_minus_infinity(score(in, at, product), product);
}

Tensor Attention::all_scores(const Tensors& in) const {
  const Tensor query = widen(in[kQuery]), key = widen(in[kKey]);
  return compute({query.size(0), query.size(2), query.size(1), key.size(1)}, [&](const Index& i) {
    const Expr product = reduce_over(Combiner::Sum, {query.size(3)}, [&](const Index& d) {
      return query({i[0], i[2], i[1], d[0]}) * key({i[0], i[3], key_head(in, i[1]), d[0]});
    });
    return score(in, i, product);
  });
}

// To write whole quantisation blocks, a task must take enough heads to fill them. This is only
// allowed if that is few heads.
bool Attention::writes_blocks(const Shape& result, int64_t depth, int64_t block) {
  constexpr int64_t kMostHeads = 4;
  const int64_t width = result[3].as_int().value_or(0);
  return (result[2] * width).is(depth) && depth % block == 0 && width % 16 == 0 &&
         std::lcm(width, block) <= kMostHeads * width;
}

Tensor Attention::define(const Tensors& in) const {
  const Tensor scores = all_scores(in), value = widen(in[kValue]);
  const Expr& keys = value.size(1);
  const Tensor maximum = reduce(Combiner::Max, scores, {3});
  const Tensor weights = compute(
      scores.shape(), [&](const Index& i) { return exp(scores(i) - softmax_shift(maximum(i))); });
  const Tensor total = reduce(Combiner::Sum, weights, {3});
  return compute(with(in[kQuery].shape(), 3, value.size(3)), [&](const Index& i) {
    const Expr sum = reduce_over(Combiner::Sum, {keys}, [&](const Index& k) {
      return weights({i[0], i[2], i[1], k[0]}) * value({i[0], k[0], key_head(in, i[2]), i[3]});
    });
    return sum / divisor(total({i[0], i[2], i[1], 0}));
  });
}

}  // namespace flambeau
