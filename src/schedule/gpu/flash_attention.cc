#include "schedule/gpu/flash_attention.h"

#include <cmath>

#include "expr/traverse.h"

namespace flambeau::gpu {
namespace {

/// The keys in one tile. With split-KV, a tile must not straddle two of SplitKv's blocks of keys.
constexpr int64_t kTileKeys = 64, kTileKeysOfPart = SplitKv::kBlockKeys / 3;
/// With a larger head_dim, the queries do not fit in registers.
constexpr int64_t kWidestOnTensorCores = 256;
/// If one query's sums need more bytes, the values' columns are divided among several thread
/// blocks, each of which computes the scores again.
constexpr int64_t kMostBytesOfSums = 512;

TileShape shape_for(const Tiling& tiling, const FlashAttention::Sizes& sizes) {
  const int64_t width = sizes.width.as_int().value_or(0);
  const bool fits = width > 0 && width <= kWidestOnTensorCores;
  TileShape shape =
      TileShape::choose(tiling.target, fits ? sizes.factors : widened(sizes.factors), false);
  if (shape.on_tensor_cores) {
    shape.rows = tiling.knobs.choose("tile_queries", shape.rows, {32, 64, 128});
    shape.threads = shape.rows * 2;
  } else {
    const int64_t usual = sizes.usual_queries <= 16 ? 16 : sizes.usual_queries <= 32 ? 32 : 64;
    shape.rows = tiling.knobs.choose("tile_queries", usual, {16, 32, 64});
  }
  return shape;
}

}  // namespace

FlashAttention::FlashAttention(const Tiling& tiling, Sizes sizes)
    : tiling_(tiling),
      w_(tiling.w),
      sizes_(std::move(sizes)),
      shape_(shape_for(tiling, sizes_)),
      tile_keys_(sizes_.parts ? kTileKeysOfPart : kTileKeys),
      tile_columns_(std::clamp(
          guess(ceil_div(sizes_.columns, shape_.least_columns())) * shape_.least_columns(),
          shape_.least_columns(), kMostBytesOfSums / size_of(shape_.sums()))) {}

void FlashAttention::write(const Shape& tiles,
                           const std::function<Problem(const Index&)>& problem_at) {
  const Expr column_tiles = ceil_div(sizes_.columns, tile_columns_);
  const Shape all =
      joined(tiles, {sizes_.parts.value_or(1), sizes_.parts ? max(column_tiles, 1) : column_tiles});
  const ThreadId id = launch(w_, element_count(all), shape_.threads);
  const Index which = unflatten(id.block, all);
  const Expr &part = which.end()[-2], first_column = which.back() * tile_columns_;
  problem_ = problem_at(which);
  tile_ = make_tile(tiling_, id.thread, shape_);
  sums_ = tile_->zeros("sums", tile_columns_);
  totals_ = for_each_query_with("totals", 0);
  maxima_ = for_each_query_with("maxima", -INFINITY);
  const LeftOperand queries = tile_->keep({problem_.query, problem_.queries, sizes_.width});

  // Key tiles start at multiples of their length, so the order of the sums does not depend on the
  // first visible key.
  const Expr skipped = problem_.first_key / tile_keys_, &end = problem_.end_key;
  const Expr keys = sizes_.parts ? SplitKv::keys_in(part, end) : end;
  w_.loop("keys", ceil_div(keys, tile_keys_) - skipped, [&](const Expr& n) {
    const Expr first =
        sizes_.parts ? SplitKv::position(part, n * tile_keys_) : (skipped + n) * tile_keys_;
    const Fragment scores = score(queries, first);
    turn_into_weights(scores);
    const auto value = [&](const Expr& c, const Expr& k) {
      return problem_.value(first_column + c, first + k);
    };
    tile_->accumulate(sums_, tile_keys_, scores,
                      {value, sizes_.columns - first_column, end - first});
  });
  tile_->lanes_of_row().combine_each(Combiner::Sum, totals_, sums_.rows);
  store(first_column, part);
}

Array FlashAttention::for_each_query_with(const std::string& name, double initial) const {
  Array values = w_.allocate(name, shape_.sums(), sums_.rows);
  for_each_query([&](const Expr& r) { w_.store(values[r], number(initial)); });
  return values;
}

Fragment FlashAttention::score(const LeftOperand& queries, const Expr& first) {
  Fragment scores = tile_->zeros("scores", tile_keys_);
  const auto key = [&](const Expr& line, const Expr& d) { return problem_.key(first + line, d); };
  tile_->accumulate(scores, sizes_.width, queries, {key, problem_.end_key - first, sizes_.width});
  tile_->for_each(scores, [&](const Expr& r, const Expr& c) {
    const Expr query = tile_->row(r), position = first + tile_->column(c);
    w_.store(scores(r, c), guard(query < problem_.queries && position < problem_.end_key,
                                 problem_.score(query, position, scores(r, c)), number(-INFINITY)));
  });
  return scores;
}

// The total sums the rounded weights, so that if all the values are equal the result is exactly
// that value.
void FlashAttention::turn_into_weights(const Fragment& scores) {
  const Array highest = for_each_query_with("highest", -INFINITY);
  tile_->for_each(scores, [&](const Expr& r, const Expr& c) {
    w_.store(highest[r], max(highest[r], scores(r, c)));
  });
  tile_->lanes_of_row().combine_each(Combiner::Max, highest, sums_.rows);
  for_each_query([&](const Expr& r) {
    const Expr maximum = w_.let("maximum", max(maxima_[r], highest[r]));
    const Expr shift = w_.let("shift", softmax_shift(maximum));
    const Expr factor = w_.let("factor", exp(maxima_[r] - shift));
    w_.store(maxima_[r], maximum);
    w_.store(totals_[r], totals_[r] * factor);
    w_.loop("c", sums_.columns,
            [&](const Expr& c) { w_.store(sums_(r, c), sums_(r, c) * factor); });
    w_.loop("c", scores.columns, [&](const Expr& c) {
      w_.store(scores(r, c), widen(cast(shape_.factors, exp(scores(r, c) - shift))));
      w_.store(totals_[r], totals_[r] + scores(r, c));
    });
  });
}

void FlashAttention::store(const Expr& first_column, const Expr& part) {
  for_each_query([&](const Expr& r) {
    const Expr query = tile_->row(r);
    w_.branch(query < problem_.queries, [&] {
      const Index place =
          sizes_.parts ? joined(problem_.place(query), {part}) : problem_.place(query);
      const auto put = [&](const Expr& column, const Expr& x) {
        tiling_.epilogue(joined(place, {column}), x);
      };
      const Expr divisor = sizes_.parts
                               ? number(1)
                               : w_.let("divisor", problem_.divisor(query, maxima_[r], totals_[r]));
      w_.loop("c", sums_.columns, [&](const Expr& c) {
        const Expr column = first_column + tile_->column(c);
        w_.branch(column < sizes_.columns, [&] { put(column, sums_(r, c) / divisor); });
      });
      if (!sizes_.parts) return;
      w_.branch(eq(first_column + tile_->column(0), 0), [&] {
        put(sizes_.columns + int64_t{SplitKv::kMaximum}, maxima_[r]);
        put(sizes_.columns + int64_t{SplitKv::kTotal}, totals_[r]);
      });
    });
  });
}

}  // namespace flambeau::gpu
