// Dense and paged attention, with or without split-KV, as problems for FlashAttention.
#include <cmath>

#include "abi/kv_cache_layout.h"
#include "expr/traverse.h"
#include "schedule/gpu/flash_attention.h"

namespace flambeau::gpu {
namespace {

void write_dense(const Attention& op, const Tiling& tiling, bool is_split) {
  const Tensor &query = tiling.in[Attention::kQuery], &key = tiling.in[Attention::kKey],
               &value = tiling.in[Attention::kValue];
  const Expr &queries = query.size(1), &keys = key.size(1);
  FlashAttention flash(tiling, {query.dtype(), query.size(3), value.size(3), guess(queries),
                                is_split ? std::optional(SplitKv::count(keys)) : std::nullopt});
  const int64_t rows = flash.tile_queries();
  flash.write({query.size(0), query.size(2), ceil_div(queries, rows)}, [&](const Index& tile) {
    const Expr &batch = tile[0], &head = tile[1], first = tile[2] * rows;
    const Expr key_head = Attention::key_head(tiling.in, head);
    return FlashAttention::Problem{
        .queries = queries - first,
        .first_key = 0,
        .end_key = op.causal ? min(keys, first + rows) : keys,
        .query = [=](const Expr& q, const Expr& d) { return query({batch, first + q, head, d}); },
        .key = [=](const Expr& k, const Expr& d) { return key({batch, k, key_head, d}); },
        .value = [=](const Expr& c, const Expr& k) { return value({batch, k, key_head, c}); },
        .score =
            [=, &in = tiling.in](const Expr& q, const Expr& k, const Expr& product) {
              return op.score(in, {batch, head, first + q, k}, product);
            },
        .divisor = [=](const Expr&, const Expr&, const Expr& total) { return op.divisor(total); },
        .place = [=](const Expr& q) { return Index{batch, first + q, head}; }};
  });
}

// A tile's queries are the tokens of one query tile, each with all the heads that share one KV
// head.
void write_paged(const PagedAttention& op, const Tiling& tiling, bool is_split) {
  Writer& w = tiling.w;
  const PagedOperands x(tiling.in);
  const DType pages = tiling.in[PagedAttention::kPool].dtype();
  const Expr parts = SplitKv::count(x.most_pages() * kPageTokens);
  FlashAttention flash(tiling, {x.query().dtype() == pages ? pages : DType::F32, x.head_dim(),
                                x.head_dim(), guess(min(x.group(), 2) * kQueryTileTokens),
                                is_split ? std::optional(parts) : std::nullopt});
  const int64_t rows = flash.tile_queries();
  flash.write(
      {x.query_tiles(), x.kv_heads(), ceil_div(x.group() * kQueryTileTokens, rows)},
      [&](const Index& tile) {
        const Expr &key_head = tile[1], first = tile[2] * rows;
        const Expr first_token = w.let("token", x.first_token(tile[0])),
                   tokens = w.let("tokens", x.token_count(tile[0])),
                   sequence = w.let("sequence", x.sequence(first_token)),
                   first_position = w.let("position", x.position(first_token)),
                   dropped = op.chunked ? w.let("dropped", x.dropped(first_token)) : Expr(0);
        const Expr queries = tokens * x.group() - first;
        const auto step = [=](const Expr& q) { return (first + q) / x.group(); };
        const auto head = [=](const Expr& q) {
          return key_head * x.group() + (first + q) % x.group();
        };
        const auto last_key = [=](const Expr& token) {
          return op.position_in_tile(first_position, token) + x.ahead(first_token + token);
        };
        const auto page = [=](const Expr& k) { return x.page(sequence, k / kPageTokens); };
        return FlashAttention::Problem{
            .queries = queries,
            .first_key = op.first_key(first_position, dropped),
            .end_key = w.let("end", select(queries > 0, last_key(tokens - 1) + 1, 0)),
            .query = [=](const Expr& q,
                         const Expr& d) { return x.query()({first_token + step(q), head(q), d}); },
            .key = [=](const Expr& k,
                       const Expr& d) { return x.key(page(k), key_head, k % kPageTokens, d); },
            .value = [=](const Expr& c,
                         const Expr& k) { return x.value(page(k), key_head, k % kPageTokens, c); },
            .score =
                [=, &in = tiling.in](const Expr& q, const Expr& k, const Expr& product) {
                  const Expr position = op.position_in_tile(first_position, step(q));
                  return select(op.first_key(position, dropped) <= k && k <= last_key(step(q)),
                                op.score(in, first_token + step(q), head(q), position - k, product),
                                -INFINITY);
                },
            .divisor = [=, &in = tiling.in](
                           const Expr& q, const Expr& maximum,
                           const Expr& total) { return op.divisor(in, head(q), maximum, total); },
            .place = [=](const Expr& q) { return Index{first_token + step(q), head(q)}; }};
      });
}

}  // namespace

void write_tiled(const Attention& op, const Tiling& tiling) { write_dense(op, tiling, false); }
void write_tiled(const SplitAttention& op, const Tiling& tiling) { write_dense(op, tiling, true); }
void write_tiled(const PagedAttention& op, const Tiling& tiling) { write_paged(op, tiling, false); }
void write_tiled(const SplitPagedAttention& op, const Tiling& tiling) {
  write_paged(op, tiling, true);
}

}  // namespace flambeau::gpu
