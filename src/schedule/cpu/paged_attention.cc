// Flash attention over the paged KV cache.
//   parallel for each KV head, run of query tiles, and split-KV part
//     for each block of keys
//       for each NR keys        scores = queries x keys, by the microkernel
//       for each 16 rows        a step of the online softmax, over the keys that each sees
//       for each NR columns     sums = sums x correction + weights x values, by the microkernel
//     for each row              the epilogue
// A row is one token's query for one of the heads that share the KV head (GQA). Each lane holds a
// key, and a page of keys is a panel, so decoding fills the vectors as well as prefill does.
//
// The blocks lie at fixed positions in the sequence, and a row's sums run over its own keys in
// order. So a token's result is bit-identical however its sequence is cut into steps.
//
// With an int8 cache, both products are of int16s. A row's weights take in the values' scales, and
// are then rounded, with one scale for the block.
#include <cmath>

#include "abi/kv_cache_layout.h"
#include "expr/dot.h"
#include "loops/vector_math.h"
#include "loops/views.h"
#include "schedule/cpu/microkernel.h"

namespace flambeau {
namespace {

constexpr int64_t kPagedKeys = SplitKv::kBlockKeys;
static_assert(kPageTokens == kPanelWidth && kPagedKeys % kPageTokens == 0);
static_assert(kPagedKeys * INT16_MAX * INT8_MAX < INT32_MAX);

/// A task takes up to this many query tiles of one sequence, so that it reads the keys for many
/// rows at once.
constexpr int64_t kMostQueryTiles = 4;

/// Reduces the terms that a vector loop gives it. A maximum ignores NaN.
class LaneReduction {
 public:
  LaneReduction(Writer& w, Combiner combiner, DType dtype = DType::F32)
      : w_(w), combiner_(combiner), partial_(w.allocate("partial", dtype, kPanelWidth)) {
    w_.vector(kPanelWidth, kPanelWidth,
              [&](const Expr& lane) { w_.store(partial_[lane], identity(combiner, dtype)); });
  }

  void add(const Expr& position, const Expr& term) const {
    const Expr own = partial_[position % kPanelWidth];
    w_.store(own, combiner_ == Combiner::Sum ? own + term : select(term > own, term, own));
  }

  Expr finish() const {
    for (int64_t half = kPanelWidth / 2; half > 0; half /= 2) {
      w_.vector(half, half, [&](const Expr& lane) { add(lane, partial_[lane + half]); });
    }
    return w_.let("combined", partial_[0]);
  }

 private:
  Writer& w_;
  Combiner combiner_;
  Array partial_;
};

class PagedWriter {
  using enum PagedOperands::Side;

 public:
  PagedWriter(const PagedAttention& op, const Tiling& tiling, bool is_split)
      : w_(tiling.w),
        op_(op),
        is_split_(is_split),
        in_(tiling.in),
        x_(tiling.in),
        epilogue_(tiling.epilogue),
        dot_(x_.is_quantised() ? std::optional(DotTypes{DType::I16, DType::I16}) : std::nullopt),
        width_(constant(x_.head_dim())),
        most_rows_(x_.group() * kQueryTileTokens * kMostQueryTiles),
        key_tile_(Tile::fitting(tiling, DType::F32, most_rows_, kPagedKeys, {dot_, 3})),
        value_tile_(Tile::fitting(tiling, DType::F32, most_rows_, width_, {dot_})),
        stride_(kPagedKeys + key_tile_.nr()),
        sums_stride_(constant(ceil_div(width_, value_tile_.nr())) * value_tile_.nr()) {}

  void write() {
    constexpr int64_t kTasksForThread = 4;
    const Expr most_keys = x_.most_pages() * kPageTokens;
    const Shape tasks{x_.kv_heads(), x_.query_tiles(), is_split_ ? SplitKv::count(most_keys) : 1};
    const Index task =
        w_.tasks(tasks, element_count(in_[PagedAttention::kQuery].shape()) * most_keys);
    head_ = task[0];
    part_ = task[2];
    const Expr together = w_.let(
        "together",
        clamp(element_count(tasks) / (kTasksForThread * thread_count()), 1, kMostQueryTiles));
    // The first tile of a run takes the whole run, and the other tiles' tasks do nothing.
    const Expr& tile = task[1];
    const auto sequence_of = [&](const Expr& t) {
      return x_.sequence(x_.first_token(clamp(t, 0, x_.query_tiles() - 1)));
    };
    sequence_ = w_.let("sequence", sequence_of(tile));
    w_.branch(eq(tile % together, 0) || ne(sequence_of(tile - 1), sequence_), [&] {
      Expr count = x_.token_count(tile);
      for (const int64_t i : sequence(1, kMostQueryTiles)) {
        const Expr joins = tile % together + i < together && tile + i < x_.query_tiles() &&
                           eq(sequence_of(tile + i), sequence_);
        count = count + select(joins, x_.token_count(min(tile + i, x_.query_tiles() - 1)), 0);
      }
      first_token_ = w_.let("first_token", x_.first_token(tile));
      attend(w_.let("count", min(count, in_[PagedAttention::kQuery].size(0) - first_token_)));
    });
  }

 private:
  Expr head_of(const Expr& row) const { return head_ * x_.group() + row % x_.group(); }
  Index query_at(const Expr& row) const { return {first_token_ + row / x_.group(), head_of(row)}; }
  Index result_at(const Expr& row, const Expr& d) const {
    return joined(query_at(row), is_split_ ? Index{part_, d} : Index{d});
  }
  Expr position_of(const Expr& row) const {
    return op_.position_in_tile(position_, row / x_.group());
  }
  /// The position after the last key that the row sees.
  Expr end_of(const Expr& row) const { return position_of(row) + x_.ahead(query_at(row)[0]) + 1; }
  Expr page(const Expr& number) const { return cast(DType::Index, pages_[number]); }

  void attend(const Expr& tokens) {
    rows_ = tokens * x_.group();
    position_ = w_.let("position", x_.position(first_token_));
    start();
    const Expr dropped = dropped_ = w_.let("dropped", x_.dropped(first_token_));
    const Expr begin =
        w_.let("begin", op_.first_key(position_, dropped) / kPageTokens * kPageTokens);
    const Expr end = w_.let("end", end_of(rows_ - 1));
    const Expr first = is_split_ ? part_ : (begin + dropped) / kPagedKeys;
    const int64_t step = is_split_ ? SplitKv::kMostParts : 1;
    w_.loop("block", ceil_div(max(ceil_div(end + dropped, kPagedKeys) - first, 0), step),
            [&](const Expr& i) {
              const Expr start = (first + i * step) * kPagedKeys - dropped;
              first_key_ = w_.let("first_key", max(start, begin));
              keys_ =
                  w_.let("keys", clamp(min(start + kPagedKeys, end) - first_key_, 0, kPagedKeys));
              find_pages(max(end - 1, 0) / kPageTokens);
              w_.loop("pages", ceil_div(keys_, key_tile_.nr()),
                      [&](const Expr& k) { score(k * key_tile_.panels); });
              w_.loop("rows", ceil_div(rows_, kPanelWidth), [&](const Expr& k) {
                softmax_step({k * kPanelWidth, min(rows_ - k * kPanelWidth, kPanelWidth)});
              });
              w_.loop("columns", sums_stride_ / value_tile_.nr(),
                      [&](const Expr& c) { accumulate(c * value_tile_.nr()); });
            });
    w_.loop("row", rows_, [&](const Expr& row) { finish(row); });
  }

  void start() {
    const Tensor& query = in_[PagedAttention::kQuery];
    const auto floats = [&](const char* name, int64_t count) {
      return w_.allocate(name, DType::F32, most_rows_ * count);
    };
    queries_ = w_.allocate("queries", widened(query.dtype()), most_rows_ * width_);
    scores_ = floats("scores", stride_);
    sums_ = floats("weighted", sums_stride_);
    maxima_ = floats("maxima", 1);
    totals_ = floats("totals", 1);
    corrections_ = floats("corrections", 1);
    if (dot_) {
      weights_ = w_.allocate("weights", DType::I16, most_rows_ * stride_);
      weight_scales_ = floats("weight_scales", 1);
    }
    w_.loop("row", rows_, [&](const Expr& row) {
      w_.store(maxima_[row], cast(DType::F32, -INFINITY));
      w_.store(totals_[row], cast(DType::F32, 0));
      // A part's rows lie far apart in the result.
      for (int64_t d = 0; is_split_ && d < width_ + kPanelWidth; d += kPanelWidth) {
        w_.prefetch(epilogue_.accesses(result_at(row, 0))[0], d);
      }
      w_.vector_loop(width_, kPanelWidth, [&](const Expr& d) {
        w_.store(queries_[row * width_ + d], widen(query(joined(query_at(row), {d}))));
      });
      w_.vector_loop(sums_stride_, kPanelWidth, [&](const Expr& d) {
        w_.store(sums_[row * sums_stride_ + d], cast(DType::F32, 0));
      });
    });
  }

  /// A tile that runs past the last page needed reads that page again.
  void find_pages(const Expr& last_page) {
    const int64_t beyond = 2 * key_tile_.panels;
    pages_ = w_.allocate("pages", DType::I64, kPagedKeys / kPageTokens + beyond);
    w_.loop("page", ceil_div(keys_, kPageTokens) + beyond, [&](const Expr& i) {
      const Expr number = min(first_key_ / kPageTokens + i, last_page);
      w_.store(pages_[i], cast(DType::I64, x_.page(sequence_, number)));
    });
    if (dot_) value_scales_ = w_.allocate("value_scales", DType::F32, stride_);
  }

  /// One of the two steps in a word of an int8 pool.
  Expr step_in_word(PagedOperands::Side side, const Expr& page, const Expr& place, const Expr& d,
                    const Expr& step) const {
    const Tensor word = full({1, 1}, word_at(DType::I32, x_.stored(side, page, head_, place, d)));
    return Encoded({&number_format("i8_as_i16x2")}, {word}, 1).step({0, step});
  }
  Expr scale_of(PagedOperands::Side side, const Expr& page, const Expr& place) const {
    return bitcast(DType::F32, word_at(DType::I32, x_.stored(side, page, head_, place, width_)));
  }

  /// Widening uses the same execution ports as the multiply-adds, so with many rows it is done
  /// once, beforehand. The product has at most `depth` steps.
  void multiply(const Tile& tile, int64_t depth, const Microkernel& product) {
    const auto as_stored = [&] { write_tiles(w_, tile, product); };
    if (in_[PagedAttention::kPool].dtype() == DType::F32) return as_stored();
    w_.branch(rows_ <= tile.mr, as_stored, [&] {
      const Array wide = w_.allocate("widened", product.dtype, depth * tile.nr());
      Microkernel over_wide = product;
      over_wide.b = [&](const Index& k, int64_t panel, const Expr& lane) {
        return wide[flatten(k, joined(product.k, {product.steps})) * tile.nr() +
                    panel * kPanelWidth + lane];
      };
      over_wide.prefetch = {};
      w_.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
        w_.loops(product.k, [&](const Index& k) {
          if (product.prefetch) product.prefetch(0, k, product.steps);
          for (const int64_t i : sequence(0, tile.panels * product.steps)) {
            const Index at = joined(k, {i % product.steps});
            w_.store(over_wide.b(at, i / product.steps, lane),
                     widen(product.b(at, i / product.steps, lane)));
          }
        });
      });
      write_tiles(w_, tile, over_wide);
    });
  }

  /// The microkernel's settings that the two products share.
  Microkernel product_over(Shape k) const {
    return {.dtype = dot_ ? DType::I32 : DType::F32,
            .dot = dot_,
            .m = rows_,
            .remainder_hint = rows_,
            .k = std::move(k),
            .steps = dot_ ? 2 : 1};
  }

  void score(const Expr& first_page) {
    const Exprs pages = mapped(sequence(0, 2 * key_tile_.panels),
                               [&](int64_t p) { return w_.let("page", page(first_page + p)); });
    const int64_t together = dot_ ? 4 : 1;  // The dimensions in one word.
    // Pages are scattered in memory, so the next pages' keys and these pages' values are
    // prefetched.
    const auto prefetch = [&](const Expr& word) {
      for (const int64_t p : sequence(0, key_tile_.panels)) {
        const Expr ahead = word * kPageTokens * together;
        w_.prefetch(x_.stored(kKey, pages[key_tile_.panels + p], head_, 0, 0), ahead);
        w_.prefetch(x_.stored(kValue, pages[p], head_, 0, 0), ahead);
      }
    };
    Microkernel product = product_over({width_ / together});
    product.a = [&](const Expr& row, const Index& k) {
      const Expr first = queries_[row * width_ + k[0] * together + 2 * k[1]];
      return dot_ ? word_at(DType::I32, first) : first;
    };
    product.b = [&](const Index& k, int64_t p, const Expr& lane) {
      return dot_ ? step_in_word(kKey, pages[p], lane, 4 * k[0], k[1])
                  : x_.key(pages[p], head_, lane, k[0]);
    };
    product.store = [&](const Expr& row, const Expr& column, const Expr& sum, const Index&) {
      const Expr& own = pages[constant(column / kPanelWidth)];
      w_.store(scores_[row * stride_ + first_page * kPageTokens + column],
               dot_ ? cast(DType::F32, sum) * scale_of(kKey, own, column % kPanelWidth) : sum);
    };
    product.prefetch = [&](const Expr& first_row, const Index& k, int64_t steps) {
      w_.branch(eq(first_row, 0), [&] {
        for (const int64_t i : sequence(0, steps / product.steps)) prefetch(k[0] + i);
      });
    };
    if (dot_) prefetch(width_ / together);  // The scales.
    multiply(key_tile_, width_, product);
    if (!dot_) return;
    w_.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
      for (const int64_t p : sequence(0, key_tile_.panels)) {
        w_.store(value_scales_[(first_page + p) * kPageTokens + lane],
                 scale_of(kValue, pages[p], lane));
      }
    });
  }

  /// The keys of the block that a row sees.
  Range seen_by(const Expr& row) {
    const Expr end = w_.let("end", clamp(end_of(row) - first_key_, 0, keys_));
    const Expr begin =
        w_.let("begin", clamp(op_.first_key(position_of(row), dropped_) - first_key_, 0, end));
    return {begin, end - begin};
  }
  /// `body` gets each key's place among those that are seen, and in the block.
  void for_keys(const Range& seen, const std::function<void(const Expr& i, const Expr& k)>& body) {
    w_.vector_loop(seen.count, kPanelWidth, [&](const Expr& i) { body(i, seen.first + i); });
  }

  /// Turns the rows' products into weights. Each stage takes all the rows before the next begins,
  /// so that none waits for the result of a reduction.
  void softmax_step(const Range& rows) {
    const Array highest = w_.allocate("highest", DType::F32, kPanelWidth);
    w_.loop("row", rows.count,
            [&](const Expr& i) { w_.store(highest[i], make_scores(rows.first + i)); });
    w_.vector(rows.count, kPanelWidth, [&](const Expr& i) {
      const Expr old = w_.let("old", maxima_[rows.first + i]),
                 maximum = w_.let("maximum", max(old, highest[i]));
      w_.store(corrections_[rows.first + i], softmax_weight(old - softmax_shift(maximum)));
      w_.store(maxima_[rows.first + i], maximum);
    });
    w_.loop("row", rows.count, [&](const Expr& i) { exponentiate(rows.first + i); });
    w_.loop("row", rows.count, [&](const Expr& i) { store_weights(rows.first + i); });
  }

  /// Returns the highest score. That misses a NaN, which makes the total NaN later.
  Expr make_scores(const Expr& row) {
    const Expr factor =
        dot_ ? w_.let("factor", in_[PagedAttention::kQueryScales](query_at(row))) : 1;
    const LaneReduction highest(w_, Combiner::Max);
    for_keys(seen_by(row), [&](const Expr& i, const Expr& k) {
      const Expr own = scores_[row * stride_ + k];
      w_.store(own, op_.score(in_, query_at(row)[0], head_of(row),
                              position_of(row) - first_key_ - k, own * factor));
      highest.add(i, own);
    });
    return highest.finish();
  }

  void exponentiate(const Expr& row) {
    const Expr shift = w_.let("shift", softmax_shift(maxima_[row]));
    // No weight is negative, so their bits compare as they do, and put a NaN above all others.
    const LaneReduction total(w_, Combiner::Sum), peak(w_, Combiner::Max, DType::I32);
    for_keys(seen_by(row), [&](const Expr& i, const Expr& k) {
      const Expr own = scores_[row * stride_ + k],
                 weight = w_.let("weight", softmax_weight(own - shift));
      total.add(i, weight);
      w_.store(own, dot_ ? weight * value_scales_[k] : weight);
      if (dot_) peak.add(i, bitcast(DType::I32, own));
    });
    w_.store(totals_[row], fma(totals_[row], corrections_[row], total.finish()));
    if (!dot_) return;
    const Expr largest = bitcast(DType::F32, max(peak.finish(), 0));
    w_.store(weight_scales_[row], max(largest * (1.0 / INT16_MAX), kSmallestScale));
  }

  /// Rounds the weights if the cache is int8. Those of the keys that the row does not see are zero.
  void store_weights(const Expr& row) {
    const Range seen = seen_by(row);
    const Array& weights = dot_ ? weights_ : scores_;
    if (dot_) {
      const Expr reciprocal = w_.let("reciprocal", 1 / weight_scales_[row]);
      for_keys(seen, [&](const Expr& /*i*/, const Expr& k) {
        w_.store(weights[row * stride_ + k],
                 nearest_integer(DType::I16, scores_[row * stride_ + k], reciprocal));
      });
    }
    const Expr end = seen.first + seen.count,
               all = dot_ ? ceil_div(keys_, kPageTokens) * kPageTokens : keys_;
    for (const Range& hidden : {Range{0, seen.first}, Range{end, all - end}}) {
      for_keys(hidden, [&](const Expr& /*i*/, const Expr& k) {
        w_.store(weights[row * stride_ + k], cast(weights.memory.type(), 0));
      });
    }
  }

  /// Any bytes after the last key have no weight. Floats there are not read, as they may be NaN.
  void accumulate(const Expr& first_column) {
    Microkernel product =
        product_over(dot_ ? Shape{ceil_div(keys_, kPageTokens), kPageTokens / 4} : Shape{keys_});
    product.a = [&](const Expr& row, const Index& k) {
      if (!dot_) return scores_[row * stride_ + k[0]];
      return word_at(DType::I32,
                     weights_[row * stride_ + k[0] * kPageTokens + k[1] * 4 + k[2] * 2]);
    };
    product.b = [&](const Index& k, int64_t p, const Expr& lane) {
      const Expr first = first_column + p * kPanelWidth;
      if (dot_) {
        return step_in_word(kValue, page(k[0]), 4 * k[1], min(first, width_ - kPanelWidth) + lane,
                            k[2]);
      }
      const Tensor row = compute({width_}, [&](const Index& d) {
        return x_.value(page(k[0] / kPageTokens), head_, k[0] % kPageTokens, d[0]);
      });
      return read_or(row, {first + lane}, 0);
    };
    product.store = [&](const Expr& row, const Expr& column, const Expr& sum, const Index&) {
      const Expr own = sums_[row * sums_stride_ + first_column + column];
      w_.store(own, fma(own, corrections_[row],
                        dot_ ? cast(DType::F32, sum) * weight_scales_[row] : sum));
    };
    multiply(value_tile_, kPagedKeys / product.steps, product);
  }

  void finish(const Expr& row) {
    const Expr factor =
        is_split_
            ? cast(DType::F32, 1)
            : w_.let("factor", 1 / op_.divisor(in_, head_of(row), maxima_[row], totals_[row]));
    w_.vector_loop(width_, kPanelWidth, [&](const Expr& d) {
      epilogue_(result_at(row, d), sums_[row * sums_stride_ + d] * factor);
    });
    if (!is_split_) return;
    epilogue_(result_at(row, width_ + SplitKv::kMaximum), maxima_[row]);
    epilogue_(result_at(row, width_ + SplitKv::kTotal), totals_[row]);
  }

  Writer& w_;
  const PagedAttention& op_;
  bool is_split_;
  const Tensors& in_;
  PagedOperands x_;
  const Epilogue& epilogue_;
  std::optional<DotTypes> dot_;  ///< Set for an int8 cache.
  int64_t width_;
  Expr most_rows_;
  Tile key_tile_, value_tile_;
  int64_t stride_, sums_stride_;  ///< Between the rows of `scores_` or `weights_`, and of `sums_`.
  // Of the running task. Positions count from the start of the block table's row.
  Expr head_, part_, sequence_, first_token_, position_, dropped_, rows_;
  Array queries_, sums_, maxima_, totals_;
  // Of the running block of keys.
  Expr first_key_, keys_;
  Array pages_, scores_, corrections_;
  Array weights_, weight_scales_, value_scales_;  ///< Only for an int8 cache.
};

}  // namespace

void write_tiled(const PagedAttention& op, const Tiling& tiling) {
  PagedWriter(op, tiling, /*is_split=*/false).write();
}

void write_tiled(const SplitPagedAttention& op, const Tiling& tiling) {
  PagedWriter(op, tiling, /*is_split=*/true).write();
}

}  // namespace flambeau
