// Flash attention, over dense or paged keys: an online softmax that keeps each query's highest
// score so far, and scales its sums down whenever that rises.
//   a block for each head, tile of queries and tile of the values' columns
//     for each tile of keys
//       scores = queries x keys        through shared memory
//       weights = exp(score - max)
//       sums += weights x values       through shared memory
//     epilogue of sums / total
#include <cmath>

#include "abi/kv_cache_layout.h"
#include "expr/traverse.h"
#include "loops/reduction.h"
#include "schedule/gpu/generators.h"
#include "schedule/gpu/tile.h"

namespace flambeau::gpu {
namespace {

/// The keys in a fragment of scores.
constexpr int64_t kFragmentKeys = 4, kTileKeys = kFragmentKeys * kSide;

/// The size of a fragment of the result. Wider values take several blocks, each with its own
/// scores.
struct TileSize {
  int64_t queries, values;

  TileSize(DType dtype, const Expr& all_queries, const Expr& width)
      : queries(std::clamp<int64_t>(guess(ceil_div(all_queries, kSide)), 1, 4)),
        values(std::clamp<int64_t>(guess(ceil_div(width, kSide)), 1, dtype == DType::F64 ? 4 : 8)) {
  }
};

/// What one block does. A query is known by its row in the tile, and so is a column of values.
struct Problem {
  DType dtype;
  Expr width, first_key, end_key;
  TileOperand::Read query, key, value;  ///< (query, d), (key, d) and (column, key).
  std::function<Expr(const Expr& query, const Expr& key, const Expr& product)> score;
  std::function<Expr(const Expr& query, const Expr& maximum, const Expr& total)> divisor;
  std::function<void(const Expr& query, const Expr& column, const Expr& result)> store;
};

class AttentionWriter {
 public:
  AttentionWriter(Writer& w, const Expr& thread, TileSize size, const Problem& problem)
      : w_(w),
        thread_(thread),
        problem_(problem),
        tile_(w, thread, problem.dtype, size.queries, std::max(size.values, kFragmentKeys)),
        sums_(tile_.zeros("sums", size.values)),
        totals_(tile_.zeros("totals", 1)),
        maxima_(tile_.zeros("maxima", 1)),
        exchange_(w.shared("exchange", problem.dtype, size.queries * kBlockThreads)) {}

  void write() {
    for_each_query([&](const Expr& r) { w_.store(maxima_(r, 0), number(-INFINITY)); });
    w_.loop("keys", ceil_div(problem_.end_key - problem_.first_key, kTileKeys), [&](const Expr& n) {
      const Expr first = problem_.first_key + n * kTileKeys;
      const Fragment scores = score(first);
      turn_into_weights(scores);
      add_values(scores, first);
    });
    store_partials(Combiner::Sum, totals_);
    for_each_query([&](const Expr& r) {
      const Expr total = w_.let("total", gather(Combiner::Sum, r));
      const Expr divisor = w_.let("divisor", problem_.divisor(tile_.row(r), maxima_(r, 0), total));
      w_.loop("c", sums_.columns, [&](const Expr& c) {
        problem_.store(tile_.row(r), tile_.column(c), sums_(r, c) / divisor);
      });
    });
  }

 private:
  Expr number(double value) const { return cast(problem_.dtype, value); }
  void for_each_query(const Writer::LoopBody& body) { w_.loop("r", sums_.rows, body); }
  Expr if_seen(const Expr& key, const Expr& value, double otherwise) const {
    return guard(key < problem_.end_key, value, number(otherwise));
  }

  Fragment score(const Expr& first) {
    Fragment scores = tile_.zeros("scores", kFragmentKeys);
    tile_.accumulate(scores, problem_.width, TileOperand::in_order(problem_.query),
                     TileOperand::in_order([&](const Expr& line, const Expr& d) {
                       return if_seen(first + line, problem_.key(first + line, d), 0);
                     }));
    tile_.for_each(scores, [&](const Expr& r, const Expr& c) {
      const Expr key = first + tile_.column(c);
      w_.store(scores(r, c),
               if_seen(key, problem_.score(tile_.row(r), key, scores(r, c)), -INFINITY));
    });
    return scores;
  }

  void turn_into_weights(const Fragment& scores) {
    store_partials(Combiner::Max, scores);
    for_each_query([&](const Expr& r) {
      const Expr maximum = w_.let("maximum", max(maxima_(r, 0), gather(Combiner::Max, r)));
      const Expr shift = w_.let("shift", select(eq(maximum, -INFINITY), 0, maximum));
      const Expr factor = w_.let("factor", exp(maxima_(r, 0) - shift));
      w_.store(maxima_(r, 0), maximum);
      w_.store(totals_(r, 0), totals_(r, 0) * factor);
      w_.loop("c", sums_.columns,
              [&](const Expr& c) { w_.store(sums_(r, c), sums_(r, c) * factor); });
      w_.loop("c", scores.columns, [&](const Expr& c) {
        w_.store(scores(r, c), exp(scores(r, c) - shift));
        w_.store(totals_(r, 0), totals_(r, 0) + scores(r, c));
      });
    });
  }

  /// Each thread is asked for just the weights that it holds.
  void add_values(const Fragment& weights, const Expr& first) {
    const auto held = [&](const Expr& row, const Expr& k) {
      return weights(row / kSide, k / kSide);
    };
    tile_.accumulate(sums_, kTileKeys, {held, true},
                     TileOperand::in_order([&](const Expr& column, const Expr& k) {
                       return if_seen(first + k, problem_.value(column, first + k), 0);
                     }));
  }

  /// With `gather`, combines a row's elements over the threads that hold them.
  void store_partials(Combiner combiner, const Fragment& fragment) {
    for_each_query([&](const Expr& r) {
      w_.store(
          exchange_[r * kBlockThreads + thread_],
          combined(combiner, fragment.columns, [&](const Index& c) { return fragment(r, c[0]); }));
    });
    w_.barrier();
  }
  Expr gather(Combiner combiner, const Expr& r) {
    return combined(combiner, kSide,
                    [&](const Index& k) { return exchange_[tile_.row(r) * kSide + k[0]]; });
  }
  Expr combined(Combiner combiner, int64_t count, const Formula& term) {
    return lower_reductions(w_, reduce_over(combiner, {count}, term), Reductions::Serial);
  }

  Writer& w_;
  Expr thread_;
  const Problem& problem_;
  Tile tile_;
  Fragment sums_, totals_, maxima_;
  Array exchange_;
};

}  // namespace

void write_tiled(const Attention& op, const Tiling& tiling) {
  Writer& w = tiling.w;
  const Tensor query = widen(tiling.in[Attention::kQuery]), key = widen(tiling.in[Attention::kKey]),
               value = widen(tiling.in[Attention::kValue]);
  const Expr &queries = query.size(1), &columns = value.size(3);
  const TileSize size(query.dtype(), queries, columns);
  const Shape tiles{query.size(0), query.size(2), ceil_div(queries, size.queries * kSide),
                    ceil_div(columns, size.values * kSide)};
  const ThreadId id = launch(w, element_count(tiles));
  const Index which = unflatten(id.block, tiles);
  const Expr &batch = which[0], &head = which[1], key_head = Attention::key_head(tiling.in, head);
  const Expr first = which[2] * size.queries * kSide, first_column = which[3] * size.values * kSide;
  const Expr zero = cast(query.dtype(), 0);
  const Problem problem{
      .dtype = query.dtype(),
      .width = query.size(3),
      .first_key = 0,
      .end_key = op.causal ? min(key.size(1), first + size.queries * kSide) : key.size(1),
      .query =
          [&](const Expr& q, const Expr& d) {
            return guard(first + q < queries, query({batch, first + q, head, d}), zero);
          },
      .key = [&](const Expr& k, const Expr& d) { return key({batch, k, key_head, d}); },
      .value =
          [&](const Expr& c, const Expr& k) {
            return guard(first_column + c < columns, value({batch, k, key_head, first_column + c}),
                         zero);
          },
      .score =
          [&](const Expr& q, const Expr& k, const Expr& product) {
            return guard(first + q < queries,
                         op.score(tiling.in, {batch, head, first + q, k}, product), zero);
          },
      .divisor = [&](const Expr&, const Expr&, const Expr& total) { return op.divisor(total); },
      .store =
          [&](const Expr& q, const Expr& c, const Expr& result) {
            w.branch(first + q < queries && first_column + c < columns,
                     [&] { tiling.epilogue({batch, first + q, head, first_column + c}, result); });
          }};
  AttentionWriter(w, id.thread, size, problem).write();
}

// The queries of a tile are tokens of one sequence, each with the heads that share one key.
void write_tiled(const PagedAttention& op, const Tiling& tiling) {
  Writer& w = tiling.w;
  const PagedOperands x(tiling.in);
  const TileSize size(DType::F32, min(x.group(), 2) * kRunTokens, x.width());
  const Shape tiles{x.runs(), x.key_heads(), ceil_div(x.group() * kRunTokens, size.queries * kSide),
                    ceil_div(x.width(), size.values * kSide)};
  const ThreadId id = launch(w, element_count(tiles));
  const Index which = unflatten(id.block, tiles);
  const Expr &key_head = which[1], first = which[2] * size.queries * kSide,
             first_column = which[3] * size.values * kSide;
  const Expr first_token = w.let("token", x.first_token(which[0])),
             tokens = w.let("tokens", x.token_count(which[0])),
             sequence = w.let("sequence", x.sequence(first_token)),
             first_position = w.let("position", x.position(first_token));
  const auto step = [&](const Expr& q) { return (first + q) / x.group(); };
  const auto head = [&](const Expr& q) { return key_head * x.group() + (first + q) % x.group(); };
  const auto page = [&](const Expr& k) { return x.page(sequence, k / kPageTokens); };
  const Expr zero = cast(DType::F32, 0);
  const Problem problem{
      .dtype = DType::F32,
      .width = x.width(),
      .first_key = op.first_key(first_position),
      .end_key = select(step(0) < tokens, op.position_in_run(first_position, tokens - 1) + 1, 0),
      .query =
          [&](const Expr& q, const Expr& d) {
            return guard(step(q) < tokens, widen(x.query()({first_token + step(q), head(q), d})),
                         zero);
          },
      .key = [&](const Expr& k,
                 const Expr& d) { return widen(x.key(page(k), key_head, k % kPageTokens, d)); },
      .value =
          [&](const Expr& c, const Expr& k) {
            return guard(first_column + c < x.width(),
                         widen(x.value(page(k), key_head, k % kPageTokens, first_column + c)),
                         zero);
          },
      .score =
          [&](const Expr& q, const Expr& k, const Expr& product) {
            const Expr position = op.position_in_run(first_position, step(q));
            return select(op.first_key(position) <= k && k <= position,
                          op.score(tiling.in, head(q), position - k, product), -INFINITY);
          },
      .divisor = [&](const Expr& q, const Expr& maximum,
                     const Expr& total) { return op.divisor(tiling.in, head(q), maximum, total); },
      .store =
          [&](const Expr& q, const Expr& c, const Expr& result) {
            w.branch(step(q) < tokens && first_column + c < x.width(), [&] {
              tiling.epilogue({first_token + step(q), head(q), first_column + c}, result);
            });
          }};
  AttentionWriter(w, id.thread, size, problem).write();
}

}  // namespace flambeau::gpu
