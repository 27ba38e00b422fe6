// Attention over the paged KV cache.
//   parallel for each KV head, query tile, and split-KV part
//     for each NR keys        scores = queries x keys, by the microkernel
//     for each row            a softmax over the keys that it sees
//     for each NR columns     weights x values, by the microkernel; then the epilogue
// A row is one token's query for one of the heads that share the KV head (GQA). Each lane holds a
// key, and a page of keys is a panel, so decoding fills the vectors as well as prefill does. A
// row's sums run over its own keys in order, so a token's result is bit-identical however its
// sequence is cut into steps.

#include "abi/kv_cache_layout.h"
#include "loops/vector_math.h"
#include "loops/views.h"
#include "schedule/cpu/microkernel.h"

namespace flambeau {
namespace {

static_assert(kPageTokens == kPanelWidth && SplitKv::kBlockKeys % kPageTokens == 0);

class PagedWriter {
 public:
  PagedWriter(const PagedAttention& op, const Tiling& tiling, bool is_split)
      : w_(tiling.w),
        op_(op),
        is_split_(is_split),
        in_(tiling.in),
        x_(tiling.in),
        epilogue_(tiling.epilogue),
        most_rows_(x_.group() * kQueryTileTokens),
        key_tile_(
            Tile::fitting(tiling, DType::F32, most_rows_, SplitKv::kBlockKeys, {.most_panels = 3})),
        value_tile_(Tile::fitting(tiling, DType::F32, most_rows_, x_.head_dim(), {})),
        stride_(most_own_keys() + key_tile_.nr()) {}

  void write() {
    start();
    w_.loop("pages", ceil_div(keys_, key_tile_.nr()),
            [&](const Expr& i) { score(i * key_tile_.panels); });
    w_.loop("row", rows_, [&](const Expr& row) { exponentiate(row); });
    w_.loop("columns", ceil_div(x_.head_dim(), value_tile_.nr()),
            [&](const Expr& i) { accumulate(i * value_tile_.nr()); });
    if (!is_split_) return;
    w_.loop("row", rows_, [&](const Expr& row) {
      epilogue_(result_at(row, x_.head_dim() + int64_t{SplitKv::kMaximum}), maxima_[row]);
      epilogue_(result_at(row, x_.head_dim() + int64_t{SplitKv::kTotal}), totals_[row]);
    });
  }

 private:
  Expr head_of(const Expr& row) const { return head_ * x_.group() + row % x_.group(); }
  Index query_at(const Expr& row, const Expr& d) const {
    return {first_token_ + row / x_.group(), head_of(row), d};
  }
  Index result_at(const Expr& row, const Expr& d) const {
    return is_split_ ? inserted(query_at(row, d), 2, part_) : query_at(row, d);
  }

  /// The most keys that one task can have. With split-KV, the first part has the most.
  Expr most_own_keys() const {
    const Expr keys = x_.most_pages() * kPageTokens;
    return is_split_ ? SplitKv::keys_in(0, keys) : keys;
  }
  /// How many of the first `keys` keys are the running task's.
  Expr own_keys(const Expr& keys) const { return is_split_ ? SplitKv::keys_in(part_, keys) : keys; }

  void start() {
    const Expr most_keys = x_.most_pages() * kPageTokens;
    const Index task =
        w_.tasks({x_.kv_heads(), x_.query_tiles(), is_split_ ? SplitKv::count(most_keys) : 1},
                 element_count(x_.query().shape()) * most_keys);
    head_ = task[0];
    part_ = task[2];
    first_token_ = w_.let("first_token", x_.first_token(task[1]));
    const Expr count = w_.let("count", x_.token_count(task[1]));
    const Expr sequence = w_.let("sequence", x_.sequence(first_token_));
    const Expr position = w_.let("position", x_.position(first_token_));
    const Expr first_page = w_.let("first_page", op_.first_key(position) / kPageTokens);
    // From here on, keys are numbered from the first page that the query tile sees, and within the
    // split-KV part.
    position_ = position - first_page * kPageTokens;
    keys_ = w_.let("keys", clamp(own_keys(op_.position_in_tile(position_, count - 1) + 1), 0,
                                 most_own_keys()));
    rows_ = count * x_.group();

    pages_ = w_.allocate("pages", DType::I64, x_.most_pages() + 2 * key_tile_.panels);
    w_.loop("page", ceil_div(keys_, kPageTokens) + 2 * key_tile_.panels, [&](const Expr& page) {
      // A tile that runs past the last page needed reads that page again.
      const Expr key = min(page, max(keys_ - 1, 0) / kPageTokens) * kPageTokens;
      const Expr number = (is_split_ ? SplitKv::position(part_, key) : key) / kPageTokens;
      w_.store(pages_[page], cast(DType::I64, x_.page(sequence, first_page + number)));
    });
    queries_ = w_.allocate("queries", DType::F32, most_rows_ * x_.head_dim());
    scores_ = w_.allocate("scores", DType::F32, most_rows_ * stride_);
    maxima_ = w_.allocate("maxima", DType::F32, most_rows_);
    totals_ = w_.allocate("totals", DType::F32, most_rows_);
    sums_ = w_.allocate("weighted", DType::F32, value_tile_.mr * value_tile_.nr());
    w_.loop("row", rows_, [&](const Expr& row) {
      w_.vector_loop(x_.head_dim(), kPanelWidth, [&](const Expr& d) {
        w_.store(queries_[row * x_.head_dim() + d], widen(x_.query()(query_at(row, d))));
      });
    });
  }

  Expr page(const Expr& number) const { return cast(DType::Index, pages_[number]); }

  /// Converting half floats uses the same execution ports as the multiply-adds, so with many rows
  /// it is done once, beforehand. The product has at most `depth` steps.
  void multiply(const Tile& tile, const Expr& depth, const Microkernel& product) {
    const auto as_stored = [&] { write_tiles(w_, tile, product); };
    if (in_[PagedAttention::kPool].dtype() == DType::F32) return as_stored();
    w_.branch(rows_ <= 2 * tile.mr, as_stored, [&] {
      const Array wide = w_.allocate("widened", DType::F32, depth * tile.nr());
      Microkernel over_wide = product;
      over_wide.b = [&](const Index& k, int64_t panel, const Expr& lane) {
        return wide[k[0] * tile.nr() + panel * kPanelWidth + lane];
      };
      over_wide.prefetch = {};
      w_.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
        w_.loops(product.k, [&](const Index& k) {
          if (product.prefetch) product.prefetch(0, k, 1);
          for (const int64_t panel : sequence(0, tile.panels)) {
            w_.store(over_wide.b(k, panel, lane), widen(product.b(k, panel, lane)));
          }
        });
      });
      write_tiles(w_, tile, over_wide);
    });
  }

  void score(const Expr& first_page) {
    const Exprs pages = mapped(sequence(0, 2 * key_tile_.panels),
                               [&](int64_t p) { return w_.let("page", page(first_page + p)); });
    // Pages are scattered in memory, so the first tile prefetches the next pages' keys and these
    // pages' values.
    const auto prefetch = [&](const Expr& first_row, const Index& d, int64_t steps) {
      w_.branch(eq(first_row, 0), [&] {
        for (const int64_t p : sequence(0, key_tile_.panels)) {
          for (const int64_t step : sequence(0, steps)) {
            w_.prefetch(x_.key(pages[key_tile_.panels + p], head_, 0, d[0] + step));
            w_.prefetch(x_.value(pages[p], head_, 0, (d[0] + step) * kPageTokens));
          }
        }
      });
    };
    multiply(key_tile_, x_.head_dim(),
             {
                 .dtype = DType::F32,
                 .m = rows_,
                 .remainder_hint = rows_,
                 .k = {x_.head_dim()},
                 .a = [&](const Expr& row,
                          const Index& d) { return queries_[row * x_.head_dim() + d[0]]; },
                 .b = [&](const Index& d, int64_t p,
                          const Expr& lane) { return x_.key(pages[p], head_, lane, d[0]); },
                 .store =
                     [&](const Expr& row, const Expr& column, const Expr& sum, const Index&) {
                       w_.store(scores_[row * stride_ + first_page * kPageTokens + column], sum);
                     },
                 .prefetch = prefetch,
             });
  }

  /// Turns the row's products into weights, which are zero for the keys that it does not see.
  void exponentiate(const Expr& row) {
    const Expr position = op_.position_in_tile(position_, row / x_.group());
    const Expr end = w_.let("end", clamp(own_keys(position + 1), 0, keys_));
    const Expr begin = w_.let("begin", min(op_.first_key(end - 1), end));
    const Expr maximum =
        update_scores(row, begin, end, Combiner::Max, [&](const Expr& k, const Expr& product) {
          const Expr key = is_split_ ? SplitKv::position(part_, k) : k;
          return op_.score(in_, head_of(row), position - key, product);
        });
    const Expr shift = w_.let("shift", softmax_shift(maximum));
    w_.store(maxima_[row], maximum);
    w_.store(totals_[row],
             update_scores(row, begin, end, Combiner::Sum, [&](const Expr&, const Expr& score) {
               return softmax_weight(score - shift);
             }));
    for (const Range& hidden : {Range{0, begin}, Range{end, keys_ - end}}) {
      w_.vector_loop(hidden.count, kPanelWidth, [&](const Expr& k) {
        w_.store(scores_[row * stride_ + hidden.first + k], cast(DType::F32, 0));
      });
    }
  }

  /// Changes each score in [begin, end), and reduces the new scores in the same pass. The maximum
  /// ignores a NaN, which still makes the sum NaN later.
  Expr update_scores(const Expr& row, const Expr& begin, const Expr& end, Combiner combiner,
                     const std::function<Expr(const Expr& k, const Expr& old)>& change) {
    constexpr int64_t kLanes = 2 * kPanelWidth;
    const Array partial = w_.allocate("partial", DType::F32, kLanes);
    const auto add = [&](const Expr& lane, const Expr& term) {
      w_.store(partial[lane], combiner == Combiner::Sum
                                  ? partial[lane] + term
                                  : select(term > partial[lane], term, partial[lane]));
    };
    w_.vector(kLanes, kLanes,
              [&](const Expr& lane) { w_.store(partial[lane], identity(combiner, DType::F32)); });
    w_.vector_loop(end - begin, kLanes, [&](const Expr& i) {
      const Expr k = begin + i, element = scores_[row * stride_ + k];
      const Expr changed = w_.let("score", change(k, element));
      w_.store(element, changed);
      add(i % kLanes, changed);
    });
    for (int64_t half = kLanes / 2; half > 0; half /= 2) {
      w_.vector(half, half, [&](const Expr& lane) { add(lane, partial[lane + half]); });
    }
    return w_.let("combined", partial[0]);
  }

  void accumulate(const Expr& first_column) {
    const auto value = [&](const Index& k, int64_t p, const Expr& lane) {
      const Tensor row = compute({x_.head_dim()}, [&](const Index& d) {
        return x_.value(page(k[0] / kPageTokens), head_, k[0] % kPageTokens, d[0]);
      });
      return read_or(row, {first_column + p * kPanelWidth + lane}, 0);
    };
    const auto emit = [&](const Expr& first, const Expr& rows) {
      w_.loop("row", rows, [&](const Expr& r) {
        const Expr divisor =
            op_.divisor(in_, head_of(first + r), maxima_[first + r], totals_[first + r]);
        const Expr factor = is_split_ ? cast(DType::F32, 1) : w_.let("factor", 1 / divisor);
        w_.vector_loop(min(x_.head_dim() - first_column, value_tile_.nr()), kPanelWidth,
                       [&](const Expr& column) {
                         epilogue_(result_at(first + r, first_column + column),
                                   sums_[r * value_tile_.nr() + column] * factor);
                       });
      });
    };
    multiply(
        value_tile_, stride_,
        {
            .dtype = DType::F32,
            .m = rows_,
            .remainder_hint = rows_,
            .k = {keys_},
            .a = [&](const Expr& row, const Index& k) { return scores_[row * stride_ + k[0]]; },
            .b = value,
            .store =
                [&](const Expr& row, const Expr& column, const Expr& sum, const Index&) {
                  w_.store(sums_[row % value_tile_.mr * value_tile_.nr() + column], sum);
                },
            .epilogue = emit,
        });
  }

  Writer& w_;
  const PagedAttention& op_;
  bool is_split_;
  const Tensors& in_;
  PagedOperands x_;
  const Epilogue& epilogue_;
  Expr most_rows_;
  Tile key_tile_, value_tile_;
  Expr stride_;  ///< The stride between rows of `scores_`.
  // Of the running task.
  Expr head_, part_, first_token_, position_, keys_, rows_;
  Array pages_, queries_, scores_, maxima_, totals_, sums_;
};

}  // namespace

void write_tiled(const PagedAttention& op, const Tiling& tiling) {
  PagedWriter(op, tiling, /*is_split=*/false).write();
}

void write_tiled(const SplitPagedAttention& op, const Tiling& tiling) {
  PagedWriter(op, tiling, /*is_split=*/true).write();
}

}  // namespace flambeau
