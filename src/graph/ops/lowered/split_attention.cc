#include "graph/ops/lowered/split_attention.h"

#include <utility>
#include "abi/kv_cache_layout.h"

namespace flambeau {
namespace {

constexpr int64_t kRoundKeys = SplitKv::kBlockKeys * SplitKv::kMostParts;

Shape shape_of_parts(Shape whole, const Expr& keys) {
  const Expr width = std::exchange(whole.back(), SplitKv::count(keys));
  return joined(whole, {width + int64_t{SplitKv::kStatistics}});
}

/// One element of an entry, over a part's share of the first `keys` keys.
Expr partial_softmax(const Expr& part, const Expr& keys, const Expr& column, const Expr& width,
                     const std::function<Expr(const Expr& key)>& score,
                     const std::function<Expr(const Expr& key, const Expr& column)>& value) {
  const auto over_keys = [&](Combiner combiner, const std::function<Expr(const Expr&)>& term) {
    return reduce_over(combiner, {SplitKv::keys_in(part, keys)},
                       [&](const Index& k) { return term(SplitKv::position(part, k[0])); });
  };
  const Expr maximum = over_keys(Combiner::Max, score);
  const Expr sum = over_keys(Combiner::Sum, [&](const Expr& key) {
    const Expr weight = exp(score(key) - softmax_shift(maximum));
    return weight * guard(column < width, value(key, column), 1);
  });
  return select(eq(column, width + int64_t{SplitKv::kMaximum}), maximum, sum);
}

}  // namespace

Expr SplitKv::keys_in(const Expr& part, const Expr& keys) {
  return keys / kRoundKeys * kBlockKeys +
         clamp(keys % kRoundKeys - part * kBlockKeys, 0, kBlockKeys);
}

Expr SplitKv::position(const Expr& part, const Expr& k) {
  return k / kBlockKeys * kRoundKeys + part * kBlockKeys + k % kBlockKeys;
}

TensorType SplitAttention::infer(Operands& in) const {
  require(!causal, "causal attention cannot be split");
  const TensorType whole = Attention::infer(in);
  return {whole.dtype, shape_of_parts(whole.shape, in[kKey].shape[1])};
}

Tensor SplitAttention::define(const Tensors& in) const {
  const Tensor scores = all_scores(in), value = widen(in[kValue]);
  const Shape shape = shape_of_parts(with(in[kQuery].shape(), 3, value.size(3)), value.size(1));
  return compute(shape, [&](const Index& i) {
    return partial_softmax(
        i[3], value.size(1), i[4], value.size(3),
        [&](const Expr& key) { return scores({i[0], i[2], i[1], key}); },
        [&](const Expr& key, const Expr& e) { return value({i[0], key, key_head(in, i[2]), e}); });
  });
}

Cost SplitAttention::cost(const Tensors& in) const {
  return cost_of(operations_in(Attention::define(in)), in);
}

TensorType SplitPagedAttention::infer(Operands& in) const {
  require(window == 0 && !has_sinks, "attention with a window or sinks cannot be split");
  const TensorType whole = PagedAttention::infer(in);
  return {whole.dtype, shape_of_parts(whole.shape, in[kBlockTable].shape[1] * kPageTokens)};
}

Tensor SplitPagedAttention::define(const Tensors& in) const {
  const PagedOperands x(in);
  return compute(
      shape_of_parts(x.query().shape(), x.most_pages() * kPageTokens), [&](const Index& i) {
        return partial_softmax(
            i[2], x.position(i[0]) + x.ahead(i[0]) + 1, i[3], x.head_dim(),
            [&](const Expr& key) {
              return score(in, i[0], i[1], x.position(i[0]) - key, x.product(i[0], i[1], key));
            },
            [&](const Expr& key, const Expr& d) { return x.value_for(i[0], i[1], key, d); });
      });
}

}  // namespace flambeau
