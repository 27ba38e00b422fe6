#include "graph/ops/paged_attention.h"

#include "abi/kv_cache_layout.h"

namespace flambeau {
namespace {

Expr below(const Expr& entry, const Expr& limit) {
  return max(min(cast(DType::Index, entry), limit - 1), 0);
}

}  // namespace

TensorType PagedAttention::infer(Operands& in) const {
  const int64_t count = kBias + (has_bias ? 1 : 0) + (has_sinks ? 1 : 0);
  in.require_count(count, count);
  require(in[kQuery].rank() == 3 && in[kPool].rank() == 4 && in[kBlockTable].rank() == 2 &&
              in[kQueryTiles].rank() == 2,
          "expected queries, a pool and its tables, got ", join(in.types()));
  require(widened(in[kQuery].dtype) == DType::F32 && widened(in[kPool].dtype) == DType::F32,
          "expected float32 or a half type, got ", in[kQuery], " and ", in[kPool]);
  const Shape &query = in[kQuery].shape, &pool = in[kPool].shape;
  require(window >= 0 && query[1].as_int() && query[2].as_int() && pool[2].as_int(),
          "the heads and their width must be fixed, and the window not negative");
  in.assume(eq(query[1] % pool[2], 0), query[1], " heads cannot share ", pool[2], " keys");
  in.assume_type(kPool, "pool", {in[kPool].dtype, {pool[0], 2, pool[2], query[2] * kPageTokens}});
  in.assume_type(kBlockTable, "block table", {DType::I64, in[kBlockTable].shape});
  in.assume_type(kTokens, "table of tokens", {DType::I64, {query[0], 2}});
  in.assume_type(kQueryTiles, "table of query tiles", {DType::I64, {in[kQueryTiles].shape[0], 2}});
  if (has_bias) {
    require(in[kBias].rank() == 2, "expected a bias of [heads, distances], got ", in[kBias]);
    in.assume_type(kBias, "bias", {DType::F32, {query[1], in[kBias].shape[1]}});
    in.assume(in[kBias].shape[1] > 0, "the bias cannot be empty");
  }
  if (has_sinks) in.assume_type(count - 1, "sinks", {DType::F32, {query[1]}});
  in.assume(pool[0] > 0 && in[kBlockTable].shape[1] > 0,
            "the pool and the block table cannot be empty");
  return {DType::F32, query};
}

Expr PagedAttention::score(const Tensors& in, const Expr& head, const Expr& distance,
                           const Expr& product) const {
  const Expr scaled =
      softcap == 0 ? product * scale : call("tanh", {product * (scale / softcap)}) * softcap;
  return has_bias ? scaled + in[kBias]({head, below(distance, in[kBias].size(1))}) : scaled;
}

Expr PagedAttention::divisor(const Tensors& in, const Expr& head, const Expr& maximum,
                             const Expr& total) const {
  return has_sinks ? total + exp(in.back()({head}) - maximum) : total;
}

Expr PagedAttention::first_key(const Expr& position) const {
  return window == 0 ? 0 : max(position - window + 1, 0);
}

Tensor PagedAttention::define(const Tensors& in) const {
  const PagedOperands x(in);
  return compute(x.query().shape(), [&](const Index& i) {
    const Expr position = x.position(i[0]), first = first_key(position);
    const auto score_of = [&](const Expr& key) {
      return score(in, i[1], position - key, x.product(i[0], i[1], key));
    };
    const auto over_keys = [&](Combiner combiner, const std::function<Expr(const Expr&)>& term) {
      return reduce_over(combiner, {position + 1 - first},
                         [&](const Index& k) { return term(first + k[0]); });
    };
    const Expr maximum = over_keys(Combiner::Max, score_of);
    const auto weight = [&](const Expr& key) { return exp(score_of(key) - maximum); };
    const auto weighted = [&](const Expr& key) {
      return weight(key) * x.value_for(i[0], i[1], key, i[2]);
    };
    return over_keys(Combiner::Sum, weighted) /
           divisor(in, i[1], maximum, over_keys(Combiner::Sum, weight));
  });
}

Expr PagedOperands::first_token(const Expr& tile) const {
  return below(in_[kQueryTiles]({tile, 0}), query().size(0));
}

Expr PagedOperands::token_count(const Expr& tile) const {
  return below(in_[kQueryTiles]({tile, 1}),
               min(query().size(0) - first_token(tile), kQueryTileTokens) + 1);
}

Expr PagedOperands::position(const Expr& token) const {
  return below(in_[kTokens]({token, 1}), most_pages() * kPageTokens);
}

Expr PagedOperands::sequence(const Expr& token) const {
  return below(in_[kTokens]({token, 0}), in_[kBlockTable].size(0));
}

Expr PagedOperands::page(const Expr& sequence, const Expr& number) const {
  return below(in_[kBlockTable]({sequence, min(number, most_pages() - 1)}), in_[kPool].size(0));
}

Expr PagedOperands::key(const Expr& page, const Expr& head, const Expr& place,
                        const Expr& d) const {
  return in_[kPool]({page, 0, head, d * kPageTokens + place});
}

Expr PagedOperands::value(const Expr& page, const Expr& head, const Expr& place,
                          const Expr& d) const {
  return in_[kPool]({page, 1, head, place * head_dim() + d});
}

Expr PagedOperands::product(const Expr& token, const Expr& head, const Expr& position) const {
  const Expr where = page(sequence(token), position / kPageTokens);
  return reduce_over(Combiner::Sum, {head_dim()}, [&](const Index& d) {
    return widen(query()({token, head, d[0]})) *
           widen(key(where, head / group(), position % kPageTokens, d[0]));
  });
}

Expr PagedOperands::value_for(const Expr& token, const Expr& head, const Expr& position,
                              const Expr& d) const {
  const Expr where = page(sequence(token), position / kPageTokens);
  return widen(value(where, head / group(), position % kPageTokens, d));
}

}  // namespace flambeau
