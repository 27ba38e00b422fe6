// Flash attention: an online softmax, which never stores more than one block of scores.
//   parallel for each batch, head and NR queries, and each split-KV part
//     for each block of keys           skipping fully masked tiles at either end
//       scores = keys x queries        the microkernel
//       weights = exp(score - max)     the running maximum rises, and earlier sums decay
//       sums += values x weights       the microkernel
//     epilogue of sums / total
// Each lane holds one query, so the softmax needs no reduction across lanes. Keys and values are
// the microkernel's A, so they are read in place, with any strides.
#include <cmath>

#include "loops/reduction.h"
#include "loops/vector_math.h"
#include "schedule/cpu/amx.h"

namespace flambeau {
namespace {

/// How many keys' scores are held at once. It is a multiple of every MR except 7, to avoid partial
/// tiles.
constexpr int64_t kKeyBlock = 120;
static_assert(SplitKv::kBlockKeys % kKeyBlock == 0);
constexpr int64_t kKeyBlockOnAmx = 4 * AmxSums::kMostRows;

/// On AMX each task rounds the keys and values anew, so it takes many queries.
Tile tile_on_amx(const Expr& queries) {
  constexpr int64_t kMostPanels = 8;
  const Expr panels = std::max<int64_t>(guess(ceil_div(queries, kPanelWidth)), 1);
  return {AmxSums::kMostRows, constant(ceil_div(panels, ceil_div(panels, kMostPanels)))};
}

class AttentionWriter {
  using enum Attention::Operand;

 public:
  /// With a `format`, the products are computed in it, on AMX.
  AttentionWriter(const Attention& op, const Tiling& tiling, bool is_split,
                  const NumberFormat* format = nullptr)
      : tiling_(tiling),
        w_(tiling.w),
        op_(op),
        is_split_(is_split),
        format_(format),
        key_block_(format == nullptr ? kKeyBlock : kKeyBlockOnAmx),
        in_(tiling.in),
        dtype_(widened(in_[kQuery].dtype())),
        tile_(format == nullptr ? Tile::fitting(tiling, dtype_, kKeyBlock, in_[kQuery].size(1), {})
                                : tile_on_amx(in_[kQuery].size(1))),
        width_(tile_.nr()) {}

  void write(const Epilogue& epilogue) {
    const Tensor &query = in_[kQuery], &key = in_[kKey];
    const Expr parts = is_split_ ? SplitKv::count(key.size(1)) : 1;
    // An epilogue that quantises needs whole blocks, which may span several heads.
    const int64_t columns =
        epilogue.block() == 0 ? 0 : std::lcm(constant(value_width()), epilogue.block());
    const Expr heads = columns == 0 ? 1 : columns / value_width();
    const Index task =
        w_.tasks({query.size(0), query.size(2) / heads, ceil_div(query.size(1), width_), parts},
                 element_count(query.shape()) * key.size(1));
    batch_ = task[0];
    head_ = task[1];
    first_query_ = task[2] * width_;
    part_ = task[3];
    if (columns == 0) return attend(std::cref(epilogue));

    const Array results = w_.allocate("results", dtype_, width_ * columns);
    w_.loop("head", heads, [&](const Expr& head) {
      head_ = task[1] * heads + head;
      attend([&](const Index& at, const Expr& value) {
        w_.store(results[(at[1] - first_query_) * columns + head * value_width() + at[3]], value);
      });
    });
    w_.loops({query_count(), columns / epilogue.block()}, [&](const Index& i) {
      epilogue.write_block([&](const Expr& place) -> Epilogue::Element {
        const Expr column = i[1] * epilogue.block() + place;
        return {{batch_, first_query_ + i[0], task[1] * heads + column / value_width(),
                 column % value_width()},
                results[i[0] * columns + column]};
      });
    });
  }

 private:
  using Output = std::function<void(const Index& at, const Expr& value)>;

  void attend(const Output& output) {
    const Tensor& key = in_[kKey];
    start();
    const Expr keys = op_.causal ? min(key.size(1), first_query_ + width_) : key.size(1);
    const Expr own_keys = is_split_ ? SplitKv::keys_in(part_, keys) : keys;
    w_.loop("block", ceil_div(own_keys, key_block_), [&](const Expr& block) {
      Expr first = is_split_ ? w_.let("first", SplitKv::position(part_, block * key_block_))
                             : block * key_block_;
      Expr count = w_.let("keys", clamp(keys - first, 0, key_block_));
      if (may_hide_keys()) leave_out_hidden(first, count);
      score(first, count, keys);
      exponentiate(first, count);
      accumulate(first, count);
    });
    finish(output);
  }

  bool may_hide_keys() const {
    return in_.size() > kMask && !refuted(op_.hides(in_, coordinates(in_[kMask].shape())));
  }

  /// Narrows the block to skip fully masked tiles at either end. Their weights would be zero, so
  /// the sums are bit-identical.
  void leave_out_hidden(Expr& first, Expr& count) {
    const Expr tiles = ceil_div(count, tile_.mr);
    const auto hidden_run = [&](const Expr& most, const std::function<Expr(const Expr&)>& tile_at) {
      const Expr run = w_.cell("hidden", cast(DType::I64, 0));
      w_.loop("tile", most, [&](const Expr& t) {
        const Expr start = tile_at(t) * tile_.mr;
        w_.branch(eq(run, cast(DType::I64, t)), [&] {
          if_hidden(first + start, min(count - start, tile_.mr), [&] { w_.store(run, run + 1); });
        });
      });
      return w_.let("hidden", clamp(cast(DType::Index, run), 0, key_block_));
    };
    const Expr end = tiles - hidden_run(tiles, [&](const Expr& t) { return tiles - 1 - t; });
    const Expr begin = hidden_run(end, std::identity());
    count = w_.let("keys", clamp(min(end * tile_.mr, count) - begin * tile_.mr, 0, key_block_));
    first = w_.let("first", first + begin * tile_.mr);
  }

  /// Runs `then` if these keys are masked for every query, and can be skipped. A masked key still
  /// gives NaN if its product or its value is not finite, so that is tested too.
  void if_hidden(const Expr& first, const Expr& count, const Writer::Body& then) {
    const Expr key_head = Attention::key_head(in_, head_);
    const Expr hidden = reduce_over(Combiner::Min, {query_count(), count}, [&](const Index& i) {
      return op_.hides(in_, {batch_, head_, first_query_ + i[0], first + i[1]});
    });
    const auto magnitude = [&](Attention::Operand operand) {
      const Tensor& x = in_[operand];
      return reduce_over(Combiner::Sum, {count, x.size(3)}, [&](const Index& i) {
        return abs(widen(x({batch_, first + i[0], key_head, i[1]})));
      });
    };
    const auto holds = [&](const Expr& e) {
      return lower_reductions(w_, e, Reductions::Vectorised);
    };
    // Testing one element first rules out most of the tiles that are not masked.
    w_.branch(op_.hides(in_, {batch_, head_, query_at(width_ - 1), first}), [&] {
      w_.branch(holds(hidden && magnitude(kValue) < INFINITY &&
                      magnitude(kKey) * query_magnitude_ < Attention::kLargestProduct),
                then);
    });
  }

  Expr query_count() const { return min(in_[kQuery].size(1) - first_query_, width_); }
  /// Lanes past the last query repeat it.
  Expr query_at(const Expr& column) const {
    return min(first_query_ + column, in_[kQuery].size(1) - 1);
  }
  Expr number(double value) const { return cast(dtype_, value); }
  const Expr& value_width() const { return in_[kValue].size(3); }

  void for_queries(const Writer::LoopBody& body) { w_.vector_loop(width_, kPanelWidth, body); }

  void start() {
    const Expr& depth = in_[kQuery].size(3);
    queries_ = w_.allocate("queries", dtype_, depth * width_);
    scores_ = w_.allocate("scores", dtype_, key_block_ * width_);
    sums_ = w_.allocate("weighted", dtype_, value_width() * width_);
    maxima_ = w_.allocate("maxima", dtype_, width_);
    totals_ = w_.allocate("totals", dtype_, width_);
    decays_ = w_.allocate("decays", dtype_, width_);
    w_.loop("q", width_, [&](const Expr& q) {
      w_.vector_loop(depth, kPanelWidth, [&](const Expr& d) {
        w_.store(queries_[d * width_ + q], widen(in_[kQuery]({batch_, query_at(q), head_, d})));
      });
    });
    for_queries([&](const Expr& q) {
      w_.store(maxima_[q], number(-INFINITY));
      w_.store(totals_[q], number(0));
      w_.loop("e", value_width(),
              [&](const Expr& e) { w_.store(sums_[e * width_ + q], number(0)); });
    });
    if (!may_hide_keys()) return;
    const auto size = [&](const Index& i) { return abs(queries_[i[0]]); };
    query_magnitude_ = lower_reductions(w_, reduce_over(Combiner::Sum, {depth * width_}, size),
                                        Reductions::Vectorised);
  }

  Expr panel_of(const Array& matrix, const Expr& row, int64_t panel, const Expr& lane) const {
    return matrix[row * width_ + panel * kPanelWidth + lane];
  }

  /// A is the keys or the values. `right` is the type that B's numbers are exact in.
  void multiply(DType right, const Microkernel& kernel) {
    if (format_ == nullptr) return write_tiles(w_, tile_, kernel);
    write_rounded_tiles(tiling_, tile_.panels, kernel, Pieces(*format_, in_[kKey].dtype(), right));
  }

  void score(const Expr& first, const Expr& count, const Expr& keys) {
    const Expr key_head = Attention::key_head(in_, head_);
    multiply(
        in_[kQuery].dtype(),
        {
            .dtype = dtype_,
            .m = count,
            .remainder_hint = key_block_ % tile_.mr == 0 ? keys : count,
            .k = {in_[kQuery].size(3)},
            .a = [&](const Expr& k,
                     const Index& d) { return in_[kKey]({batch_, first + k, key_head, d[0]}); },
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
          w_.store(element, op_.score(in_, {batch_, head_, query_at(q), first + k}, element));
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
    const Expr key_head = Attention::key_head(in_, head_);
    multiply(
        dtype_,
        {
            .dtype = dtype_,
            .m = value_width(),
            .remainder_hint = value_width(),
            .k = {count},
            .a = [&](const Expr& e,
                     const Index& k) { return in_[kValue]({batch_, first + k[0], key_head, e}); },
            .b = [&](const Index& k, int64_t p,
                     const Expr& lane) { return panel_of(scores_, k[0], p, lane); },
            .store =
                [&](const Expr& e, const Expr& q, const Expr& sum, const Index&) {
                  w_.store(sums_[e * width_ + q], fma(sums_[e * width_ + q], decays_[q], sum));
                },
        });
  }

  void finish(const Output& output) {
    w_.loop("q", query_count(), [&](const Expr& q) {
      const Index whole{batch_, first_query_ + q, head_};
      const Index at = is_split_ ? joined(whole, {part_}) : whole;
      const Expr factor = is_split_ ? number(1) : w_.let("factor", 1 / op_.divisor(totals_[q]));
      w_.vector_loop(value_width(), kPanelWidth, [&](const Expr& e) {
        output(joined(at, {e}), sums_[e * width_ + q] * factor);
      });
      if (!is_split_) return;
      output(joined(at, {value_width() + int64_t{SplitKv::kMaximum}}), maxima_[q]);
      output(joined(at, {value_width() + int64_t{SplitKv::kTotal}}), totals_[q]);
    });
  }

  const Tiling& tiling_;
  Writer& w_;
  const Attention& op_;
  bool is_split_;
  const NumberFormat* format_;
  int64_t key_block_;
  const Tensors& in_;
  DType dtype_;
  Tile tile_;
  int64_t width_;

  // Of the running task. Each array has one column for each query.
  Expr batch_, head_, first_query_, part_, query_magnitude_;
  Array queries_, scores_, sums_, maxima_, totals_, decays_;
};

}  // namespace

void write_tiled(const Attention& op, const Tiling& tiling) {
  AttentionWriter(op, tiling, /*is_split=*/false).write(tiling.epilogue);
}

void write_tiled(const RoundedAttention& op, const Tiling& tiling) {
  if (!tiling.target.has_amx()) return write_tiled(static_cast<const Attention&>(op), tiling);
  with_amx(tiling.w, [&] {
    AttentionWriter(op, tiling, /*is_split=*/false, op.format).write(tiling.epilogue);
  });
}

void write_tiled(const SplitAttention& op, const Tiling& tiling) {
  AttentionWriter(op, tiling, /*is_split=*/true).write(tiling.epilogue);
}

}  // namespace flambeau
