#include "graph/ops/paged_attention.h"

#include "abi/kv_cache_layout.h"
#include "expr/dot.h"

namespace flambeau {
namespace {

Expr below(const Expr& entry, const Expr& limit) {
  return max(min(cast(DType::Index, entry), limit - 1), 0);
}

/// The position of the operand after the tables and any scales.
int64_t first_extra(DType pool) {
  return PagedAttention::kQueryScales + (pool == DType::I8 ? 1 : 0);
}

}  // namespace

TensorType PagedAttention::infer(Operands& in) const {
  in.require_count(kQueryScales, kQueryScales + 3);
  const DType pages = in[kPool].dtype;
  const int64_t bias = first_extra(pages);
  const int64_t count = bias + (has_bias ? 1 : 0) + (has_sinks ? 1 : 0);
  in.require_count(count, count);
  require(in[kQuery].rank() == 3 && in[kPool].rank() == 4 && in[kBlockTable].rank() == 2 &&
              in[kQueryTiles].rank() == 2,
          "expected queries, a pool and its tables, got ", join(in.types()));
  require(pages == DType::I8
              ? in[kQuery].dtype == DType::I16
              : widened(in[kQuery].dtype) == DType::F32 && widened(pages) == DType::F32,
          "expected float32, a half type, or int16 queries and an int8 pool, got ", in[kQuery],
          " and ", in[kPool]);
  const Shape &query = in[kQuery].shape, &pool = in[kPool].shape;
  require(window >= 0 && query[1].as_int() && query[2].as_int() && pool[2].as_int(),
          "the heads and their width must be fixed, and the window not negative");
  in.assume(eq(query[1] % pool[2], 0), query[1], " heads cannot share ", pool[2], " keys");
  in.assume_type(
      kPool, "pool",
      {pages, {pool[0], 2, pool[2], token_elements(pages, constant(query[2])) * kPageTokens}});
  if (pages == DType::I8) {
    require((query[2] % kByteCacheWidth).is(0), "quantised queries are padded as the keys are");
    in.assume_type(kQueryScales, "scales", {DType::F32, without(query, 2)});
  }
  in.assume_type(kBlockTable, "block table", {DType::I64, in[kBlockTable].shape});
  const int64_t columns = in[kTokens].rank() == 2 ? in[kTokens].shape[1].as_int().value_or(0) : 0;
  in.assume_type(kTokens, "table of tokens",
                 {DType::I64, {query[0], std::clamp<int64_t>(columns, 2, 4)}});
  in.assume_type(kQueryTiles, "table of query tiles", {DType::I64, {in[kQueryTiles].shape[0], 2}});
  if (has_bias) {
    const Shape& given = in[bias].shape;
    require(given.size() == 2 || given.size() == 3, "expected a bias of [heads, distances], got ",
            in[bias]);
    const Shape rows =
        given.size() == 2 ? Shape{query[1]} : Shape{query[0], given[1].is(1) ? given[1] : query[1]};
    in.assume_type(bias, "bias", {DType::F32, joined(rows, {given.back()})});
    in.assume(given.back() > 0, "the bias cannot be empty");
  }
  if (has_sinks) in.assume_type(count - 1, "sinks", {DType::F32, {query[1]}});
  in.assume(pool[0] > 0 && in[kBlockTable].shape[1] > 0,
            "the pool and the block table cannot be empty");
  return {DType::F32, query};
}

Expr PagedAttention::score(const Tensors& in, const Expr& token, const Expr& head,
                           const Expr& distance, const Expr& product) const {
  const Expr scaled =
      softcap == 0 ? product * scale : call("tanh", {product * (scale / softcap)}) * softcap;
  if (!has_bias) return scaled;
  const Tensor& bias = in[first_extra(in[kPool].dtype())];
  const Expr column = below(distance, bias.shape().back());
  if (bias.rank() == 2) return scaled + bias({head, column});
  return scaled + bias({below(token, bias.size(0)), bias.size(1).is(1) ? Expr(0) : head, column});
}

Cost PagedAttention::cost(const Tensors& in) const {
  const PagedOperands x(in);
  const Expr sequences = in[kBlockTable].size(0), longest = x.most_pages() * kPageTokens;
  // On average, a new token comes before half of its sequence's others.
  const Expr seen = causal ? max(longest - in[kQuery].size(0) / max(2 * sequences, 1), 0) : longest;
  const Expr keys = window == 0 ? seen : min(seen, window);
  Cost cost = cost_of(4 * element_count(in[kQuery].shape()) * keys, in);
  cost.reads[kPool] = sequences * x.most_pages() * element_count(part(in[kPool].shape(), 1));
  if (x.is_quantised()) cost.multiplies = DType::I16;
  return cost;
}

Expr PagedAttention::divisor(const Tensors& in, const Expr& head, const Expr& maximum,
                             const Expr& total) const {
  return has_sinks ? total + exp(in.back()({head}) - maximum) : total;
}

Expr PagedAttention::first_key(const Expr& position, const Expr& dropped) const {
  if (window == 0) return 0;
  return max(position - (chunked ? (position + dropped) % window : Expr(window - 1)), 0);
}

Tensor PagedAttention::define(const Tensors& in) const {
  const PagedOperands x(in);
  return compute(x.query().shape(), [&](const Index& i) {
    const Expr position = x.position(i[0]), first = first_key(position, x.dropped(i[0]));
    const auto score_of = [&](const Expr& key) {
      return score(in, i[0], i[1], position - key, x.product(i[0], i[1], key));
    };
    const auto over_keys = [&](Combiner combiner, const std::function<Expr(const Expr&)>& term) {
      return reduce_over(combiner, {position + x.ahead(i[0]) + 1 - first},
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

Tensor PagedOperands::query() const {
  if (!is_quantised()) return in_[kQuery];
  return compute(in_[kQuery].shape(), [&](const Index& i) {
    return cast(DType::F32, in_[kQuery](i)) * in_[kQueryScales](without(i, 2));
  });
}

Expr PagedOperands::first_token(const Expr& tile) const {
  return below(in_[kQueryTiles]({tile, 0}), in_[kQuery].size(0));
}

Expr PagedOperands::token_count(const Expr& tile) const {
  return below(in_[kQueryTiles]({tile, 1}),
               min(in_[kQuery].size(0) - first_token(tile), kQueryTileTokens) + 1);
}

Expr PagedOperands::position(const Expr& token) const {
  return below(in_[kTokens]({token, 1}), most_pages() * kPageTokens);
}

Expr PagedOperands::sequence(const Expr& token) const {
  return below(in_[kTokens]({token, 0}), in_[kBlockTable].size(0));
}

Expr PagedOperands::dropped(const Expr& token) const {
  constexpr int64_t kMostPages = int64_t{1} << 40;
  if (in_[kTokens].size(1).is(2)) return 0;
  return below((in_[kTokens]({token, 2}) - in_[kTokens]({token, 1})) / kPageTokens, kMostPages) *
         kPageTokens;
}

Expr PagedOperands::ahead(const Expr& token) const {
  if (!in_[kTokens].size(1).is(4)) return 0;
  return below(in_[kTokens]({below(token, in_[kTokens].size(0)), 3}), in_[kTokens].size(0));
}

Expr PagedOperands::page(const Expr& sequence, const Expr& number) const {
  return below(in_[kBlockTable]({sequence, min(number, most_pages() - 1)}), in_[kPool].size(0));
}

Expr PagedOperands::stored(Side side, const Expr& page, const Expr& head, const Expr& place,
                           const Expr& d) const {
  Expr offset = side == kKey ? d * kPageTokens + place : place * head_dim() + d;
  if (is_quantised()) {
    const auto in_word = [](const Expr& k) { return k % 2 * 2 + k % 4 / 2; };
    const Expr element = side == kKey ? (d / 4 * kPageTokens + place) * 4 + in_word(d)
                                      : (place / 4 * head_dim() + d) * 4 + in_word(place);
    offset = select(d < head_dim(), element,
                    head_dim() * kPageTokens + place * kScaleBytes + d - head_dim());
  }
  return in_[kPool]({page, int64_t{side}, head, offset});
}

Expr PagedOperands::number(Side side, const Expr& page, const Expr& head, const Expr& place,
                           const Expr& d) const {
  const auto element = [&](const Expr& k) { return stored(side, page, head, place, k); };
  if (!is_quantised()) return element(d);
  const Exprs scale = mapped(flambeau::sequence(0, kScaleBytes),
                             [&](int64_t k) { return element(head_dim() + k); });
  return cast(DType::F32, element(d)) * bitcast(DType::F32, word_of(DType::I32, scale));
}

Expr PagedOperands::key(const Expr& page, const Expr& head, const Expr& place,
                        const Expr& d) const {
  return number(kKey, page, head, place, d);
}

Expr PagedOperands::value(const Expr& page, const Expr& head, const Expr& place,
                          const Expr& d) const {
  return number(kValue, page, head, place, d);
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
