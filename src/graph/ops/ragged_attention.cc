#include "graph/ops/ragged_attention.h"

namespace flambeau {
namespace {

/// For a key that comes `distance` tokens after the query.
Expr bias_at(const Tensor& bias, const Expr& head, const Expr& distance) {
  return bias({head, max(min(distance + bias.size(1) / 2, bias.size(1) - 1), 0)});
}

}  // namespace

TensorType RaggedAttention::infer(Operands& in) {
  in.require_count(kBias, kBias + 1);
  require(in[kQuery].rank() == 3 && in[kKey].rank() == 3 && in[kValue].rank() == 3,
          "expected queries, keys and values of [tokens, heads, width], got ", join(in.types()));
  const Shape &query = in[kQuery].shape, &key = in[kKey].shape;
  const Expr& width = in[kValue].shape[2];
  in.assume_type(kQuery, "query", {DType::F32, query});
  in.assume_type(kKey, "key", {DType::F32, with(query, 1, key[1])});
  in.assume_type(kValue, "value", {DType::F32, {query[0], key[1], width}});
  in.assume(eq(query[1] % key[1], 0), query[1], " heads cannot share ", key[1], " keys");
  in.assume_type(kSpans, "spans", {DType::I64, {query[0], 2}});
  if (in.count() > kBias) {
    require(in[kBias].rank() == 2, "expected a bias of [heads, distances], got ", in[kBias]);
    in.assume_type(kBias, "bias", {DType::F32, {query[1], in[kBias].shape[1]}});
    in.assume(in[kBias].shape[1] > 0, "the bias cannot be empty");
  }
  return {DType::F32, with(query, 2, width)};
}

Cost RaggedAttention::cost(const Tensors& in) {
  constexpr int64_t kUsualLength = 64;
  return cost_of(4 * element_count(in[kQuery].shape()) * min(in[kKey].size(0), kUsualLength), in);
}

std::pair<Expr, Expr> RaggedAttention::sequence_of(const Tensors& in, const Expr& token) {
  const auto entry = [&](int64_t side) { return cast(DType::Index, in[kSpans]({token, side})); };
  const Expr first = max(min(entry(0), token), 0);
  return {first, min(max(entry(1), token + 1), in[kSpans].size(0)) - first};
}

Tensors RaggedAttention::dense_operands(const Tensors& in, const Expr& first, const Expr& length) {
  Tensors own = mapped(part(in, 0, kSpans), [&](const Tensor& x) {
    return compute({1, length, x.size(1), x.size(2)},
                   [&](const Index& i) { return x({first + i[1], i[2], i[3]}); });
  });
  if (std::ssize(in) == kBias) return own;
  return joined(own, {compute({1, in[kQuery].size(1), length, length}, [&](const Index& i) {
                  return bias_at(in[kBias], i[1], i[3] - i[2]);
                })});
}

Tensor RaggedAttention::define(const Tensors& in) const {
  const Tensor &query = in[kQuery], &value = in[kValue];
  return compute(with(query.shape(), 2, value.size(2)), [&](const Index& i) {
    const std::pair<Expr, Expr> own = sequence_of(in, i[0]);
    const Expr head = i[1] / (query.size(1) / value.size(1));
    const auto score = [&](const Expr& key) {
      const Expr scaled =
          reduce_over(Combiner::Sum, {query.size(2)},
                      [&](const Index& d) {
                        return query({i[0], i[1], d[0]}) * in[kKey]({key, head, d[0]});
                      }) *
          scale;
      return std::ssize(in) == kBias ? scaled : scaled + bias_at(in[kBias], i[1], key - i[0]);
    };
    const auto over_keys = [&](Combiner combiner, const std::function<Expr(const Expr&)>& term) {
      return reduce_over(combiner, {causal ? i[0] + 1 - own.first : own.second},
                         [&](const Index& k) { return term(own.first + k[0]); });
    };
    const Expr shift = softmax_shift(over_keys(Combiner::Max, score));
    const auto weight = [&](const Expr& key) { return exp(score(key) - shift); };
    const auto weighted = [&](const Expr& key) { return weight(key) * value({key, head, i[2]}); };
    return over_keys(Combiner::Sum, weighted) / dense().divisor(over_keys(Combiner::Sum, weight));
  });
}

}  // namespace flambeau
