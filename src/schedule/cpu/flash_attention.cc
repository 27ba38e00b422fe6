// Flash attention: an online softmax, which never stores more than one block of scores.
// A task takes NR queries, and for each block of keys it computes:
//   scores = keys x queries        the microkernel
//   weights = exp(score - max)     the running maximum rises, and earlier sums decay
//   sums += values x weights       the microkernel
// Each lane holds one query, so the softmax needs no reduction across lanes. Keys and values are
// the microkernel's A, so they are read in place, with any strides.
#include <cmath>

#include "graph/ops/ragged_attention.h"
#include "loops/vector_math.h"
#include "schedule/cpu/attention_writer.h"
#include "schedule/cpu/microkernel.h"

namespace flambeau {
namespace {

/// How many keys' scores are held at once. It is a multiple of every MR except 7, to avoid partial
/// tiles.
constexpr int64_t kKeyBlock = 120;
static_assert(SplitKv::kBlockKeys % kKeyBlock == 0);

class FlashAttentionWriter : public AttentionWriter {
 public:
  FlashAttentionWriter(const Attention& op, const Tiling& tiling, bool is_split)
      : FlashAttentionWriter(op, tiling, is_split,
                             Tile::fitting(tiling, widened(tiling.in[kQuery].dtype()), kKeyBlock,
                                           tiling.in[kQuery].size(1), {})) {}

  FlashAttentionWriter(const Attention& op, const Tiling& tiling, bool is_split, const Tile& tile)
      : AttentionWriter(op, tiling, is_split, {tile.nr(), kKeyBlock, tile.mr}),
        dtype_(widened(in_[kQuery].dtype())),
        tile_(tile),
        width_(tile.nr()) {}

 private:
  Expr number(double value) const { return cast(dtype_, value); }

  void for_queries(const Writer::LoopBody& body) { w_.vector_loop(width_, kPanelWidth, body); }

  void start() override {
    const Expr& depth = in_[kQuery].size(3);
    queries_ = w_.allocate("queries", dtype_, depth * width_);
    scores_ = w_.allocate("scores", dtype_, kKeyBlock * width_);
    sums_ = w_.allocate("weighted", dtype_, value_width() * width_);
    maxima_ = w_.allocate("maxima", dtype_, width_);
    totals_ = w_.allocate("totals", dtype_, width_);
    decays_ = w_.allocate("decays", dtype_, width_);
    w_.loop("q", width_, [&](const Expr& q) {
      w_.vector_loop(depth, kPanelWidth, [&](const Expr& d) {
        w_.store(queries_[d * width_ + q], widen(query(q, d)));
      });
    });
    for_queries([&](const Expr& q) {
      w_.store(maxima_[q], number(-INFINITY));
      w_.store(totals_[q], number(0));
      w_.loop("e", value_width(),
              [&](const Expr& e) { w_.store(sums_[e * width_ + q], number(0)); });
    });
  }

  void add_keys(const Expr& first, const Expr& count) override {
    multiply_keys(first, count);
    exponentiate(first, count);
    accumulate(first, count);
  }

  Expr panel_of(const Array& matrix, const Expr& row, int64_t panel, const Expr& lane) const {
    return matrix[row * width_ + panel * kPanelWidth + lane];
  }

  void multiply_keys(const Expr& first, const Expr& count) {
    write_tiles(
        w_, tile_,
        {
            .dtype = dtype_,
            .m = count,
            .remainder_hint = kKeyBlock % tile_.mr == 0 ? key_count() : count,
            .k = {in_[kQuery].size(3)},
            .a = [&](const Expr& k, const Index& d) { return of_key(kKey, first + k, d[0]); },
            .b = [&](const Index& d, int64_t p,
                     const Expr& lane) { return panel_of(queries_, d[0], p, lane); },
            .store = [&](const Expr& k, const Expr& q, const Expr& sum,
                         const Index&) { w_.store(scores_[k * width_ + q], sum); },
        });
  }

  /// The panels are interleaved, which hides the latency of each one's chain of operations.
  void exponentiate(const Expr& first, const Expr& count) {
    w_.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
      const auto for_panels = [&](const std::function<void(int64_t, const Expr&)>& body) {
        for (const int64_t p : sequence(0, tile_.panels)) body(p, p * kPanelWidth + lane);
      };
      Exprs maxima, shifts, totals;
      for_panels([&](int64_t, const Expr& q) { maxima.push_back(w_.cell("maximum", maxima_[q])); });
      w_.loop("k", count, [&](const Expr& k) {
        for_panels([&](int64_t p, const Expr& q) {
          const Expr element = scores_[k * width_ + q];
          w_.store(element, score(q, first + k, element));
          // The maximum ignores a NaN, which still makes the total NaN below.
          w_.store(maxima[p], select(element > maxima[p], element, maxima[p]));
        });
      });
      for (const Expr& maximum : maxima) {
        shifts.push_back(w_.let("shift", softmax_shift(maximum)));
        totals.push_back(w_.cell("total", number(0)));
      }
      w_.loop("k", count, [&](const Expr& k) {
        for_panels([&](int64_t p, const Expr& q) {
          const Expr element = scores_[k * width_ + q];
          w_.store(element, softmax_weight(element - shifts[p]));
          w_.store(totals[p], totals[p] + element);
        });
      });
      for_panels([&](int64_t p, const Expr& q) {
        w_.store(decays_[q], softmax_weight(maxima_[q] - shifts[p]));
        w_.store(totals_[q], fma(totals_[q], decays_[q], totals[p]));
        w_.store(maxima_[q], maxima[p]);
      });
    });
  }

  void accumulate(const Expr& first, const Expr& count) {
    write_tiles(
        w_, tile_,
        {
            .dtype = dtype_,
            .m = value_width(),
            .remainder_hint = value_width(),
            .k = {count},
            .a = [&](const Expr& e, const Index& k) { return of_key(kValue, first + k[0], e); },
            .b = [&](const Index& k, int64_t p,
                     const Expr& lane) { return panel_of(scores_, k[0], p, lane); },
            .store =
                [&](const Expr& e, const Expr& q, const Expr& sum, const Index&) {
                  w_.store(sums_[e * width_ + q], fma(sums_[e * width_ + q], decays_[q], sum));
                },
        });
  }

  void finish(const Output& output) override {
    w_.loop("q", query_count(), [&](const Expr& q) {
      const Index at = row_of(q);
      const Expr factor = is_split_ ? number(1) : w_.let("factor", 1 / op_.divisor(totals_[q]));
      w_.vector_loop(value_width(), kPanelWidth, [&](const Expr& e) {
        output(joined(at, {e}), sums_[e * width_ + q] * factor);
      });
      if (!is_split_) return;
      output(joined(at, {value_width() + int64_t{SplitKv::kMaximum}}), maxima_[q]);
      output(joined(at, {value_width() + int64_t{SplitKv::kTotal}}), totals_[q]);
    });
  }

  DType dtype_;
  Tile tile_;
  int64_t width_;

  // Of the running task. Each array has one column for each query.
  Array queries_, scores_, sums_, maxima_, totals_, decays_;
};

}  // namespace

void write_tiled(const Attention& op, const Tiling& tiling) {
  FlashAttentionWriter(op, tiling, /*is_split=*/false).write(tiling.epilogue);
}

void write_tiled(const SplitAttention& op, const Tiling& tiling) {
  FlashAttentionWriter(op, tiling, /*is_split=*/true).write(tiling.epilogue);
}

// A sequence's blocks of queries count from its own start, so its results do not depend on where it
// lies. A task takes the blocks that begin among its tokens.
void write_tiled(const RaggedAttention& op, const Tiling& tiling) {
  constexpr int64_t kQueries = 2 * kPanelWidth;  // Many sequences are short.
  Writer& w = tiling.w;
  const Tile tile = Tile::fitting(tiling, DType::F32, kKeyBlock, kQueries, {});
  const Tensor& queries = tiling.in[RaggedAttention::kQuery];
  const Index task = w.tasks({ceil_div(queries.size(0), tile.nr()), queries.size(1)},
                             element_count(queries.shape()) * tile.nr());
  w.loop("token", min(queries.size(0) - task[0] * tile.nr(), tile.nr()), [&](const Expr& i) {
    const Expr token = task[0] * tile.nr() + i;
    const std::pair<Expr, Expr> own = RaggedAttention::sequence_of(tiling.in, token);
    const Expr first = w.let("start", own.first);
    w.branch(eq((token - first) % tile.nr(), 0), [&] {
      const Tensors in =
          RaggedAttention::dense_operands(tiling.in, first, w.let("length", max(own.second, 1)));
      const Attention dense = op.dense();
      FlashAttentionWriter(dense, {w, in, tiling.epilogue, tiling.target, tiling.knobs},
                           /*is_split=*/false, tile)
          .write_block(task[1], token - first, [&](const Index& at, const Expr& value) {
            tiling.epilogue({first + at[1], at[2], at[3]}, value);
          });
    });
  });
}

}  // namespace flambeau
