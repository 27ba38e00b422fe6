// Flash attention on AMX. For each block of keys, a task rounds the keys and values into panels of
// bfloat16. Then, for each 32 of its queries:
//   scores = queries x keys        on tiles
//   weights = exp(score - max)     a row at a time, with a key in each lane
//   sums += weights x values       on tiles
// In this orientation only the keys are transposed. Along K, a word pairs each of 16 elements with
// the one 16 further on, so that two vectors of floats make one of words with no shuffle.
#include <cmath>

#include "base/arithmetic.h"
#include "expr/dot.h"
#include "expr/polynomial.h"
#include "expr/traverse.h"
#include "loops/vector_math.h"
#include "schedule/cpu/amx.h"
#include "schedule/cpu/attention_writer.h"

namespace flambeau {
namespace {

/// The elements along K that one tile register holds.
constexpr int64_t kChunk = 2 * kAmxSteps;
constexpr int64_t kKeysOnAmx = 8 * kChunk;
/// Each task rounds the keys and values anew, so it takes many queries.
constexpr int64_t kQueriesOnAmx = 8 * AmxSums::kMostRows;

/// A matrix of words, in one copy for each of its pieces.
struct Rounded {
  std::vector<Piece> pieces;
  Array words;
  int64_t lines, steps;

  /// A left operand is stored in rows, and a right one in panels.
  Expr in_rows(Piece piece, const Expr& line, const Expr& step) const {
    return words[start_of(piece) + line * steps + step];
  }
  Expr in_panels(Piece piece, const Expr& line, const Expr& step) const {
    return words[start_of(piece) + (line / kPanelWidth * steps + step) * kPanelWidth +
                 line % kPanelWidth];
  }
  int64_t start_of(Piece piece) const { return position_of(pieces, piece) * lines * steps; }
  bool is_split() const { return contains(pieces, Piece::Low); }
};

/// The same as `piece_of`, in fewer instructions, for a number from 0 to 1. Ties round up.
Expr piece_of_weight(const Expr& weight, Piece piece) {
  const auto rounded = [](const Expr& x) {
    return bitcast(DType::F32, (bitcast(DType::I32, x) + 0x8000) & ~0xFFFF);
  };
  return piece == Piece::Low ? rounded(weight - rounded(weight)) : rounded(weight);
}

class AmxAttentionWriter : public AttentionWriter {
 public:
  AmxAttentionWriter(const RoundedAttention& op, const Tiling& tiling)
      : AmxAttentionWriter(
            op, tiling, even_share(tiling.in[kQuery].size(1), kQueriesOnAmx, AmxSums::kMostRows)) {}

 private:
  AmxAttentionWriter(const RoundedAttention& op, const Tiling& tiling, int64_t queries)
      : AttentionWriter(op, tiling, /*is_split=*/false, {queries, kKeysOnAmx, kChunk}),
        instruction_(*tiling.target.find_dot({DType::BF16, DType::BF16, DotForm::Tile})),
        format_(*op.format),
        most_queries_(queries),
        depth_(constant(in_[kQuery].size(3))),
        width_(round_up(constant(value_width()), kPanelWidth)) {}

  Rounded rounded(const std::string& name, const std::vector<Piece>& pieces, int64_t lines,
                  int64_t depth) {
    const int64_t steps = round_up(depth, kChunk) / 2;
    return {pieces, w_.scratch(name, DType::I32, std::ssize(pieces) * lines * steps), lines, steps};
  }

  /// The weights are always float32. A bfloat16 value needs no low piece, but the one that meets a
  /// weight's low piece must be finite.
  void start() override {
    using enum Piece;
    const bool are_exact = format_.splits && in_[kKey].dtype() == DType::BF16;
    const std::vector<Piece> pieces = are_exact ? std::vector{Whole} : format_.pieces();
    queries_ = rounded("queries", pieces, most_queries_, depth_);
    keys_ = rounded("keys", pieces, kKeysOnAmx, depth_);
    weights_ = rounded("weights", format_.pieces(), AmxSums::kMostRows, kKeysOnAmx);
    values_ = rounded("values", are_exact ? std::vector{High, Whole} : pieces, width_, kKeysOnAmx);
    sums_ = w_.scratch("weighted", DType::F32, most_queries_ * width_);
    maxima_ = w_.allocate("maxima", DType::F32, most_queries_);
    totals_ = w_.allocate("totals", DType::F32, most_queries_ * kPanelWidth);
    w_.loop("q", query_count(), [&](const Expr& q) {
      round_line(queries_, &Rounded::in_rows, q, [&](const Expr& d) { return query(q, d); });
      w_.store(maxima_[q], cast(DType::F32, -INFINITY));
      fill(totals_, q * kPanelWidth, kPanelWidth, 0);
      fill(sums_, q * width_, width_, 0);
    });
  }

  void fill(const Array& array, const Expr& first, const Expr& count, double value) {
    w_.vector_loop(count, kPanelWidth,
                   [&](const Expr& i) { w_.store(array[first + i], cast(DType::F32, value)); });
  }

  using Place = decltype(&Rounded::in_rows);
  using AlongK = std::function<Expr(const Expr&)>;

  /// Stores one word of each piece. Zeros follow the `length` elements of K.
  void round_step(const Rounded& to, Place place, const Expr& line, const Expr& chunk,
                  const Expr& step, const Expr& length, const AlongK& element) {
    const Exprs pair = mapped(sequence(0, 2), [&](int64_t half) {
      const Expr k = chunk * kChunk + half * kAmxSteps + step, x = element(k);
      return w_.let("x", guard(k < length, x, cast(x.type(), 0)));
    });
    for (const Piece piece : to.pieces) {
      w_.store((to.*place)(piece, line, chunk * kAmxSteps + step),
               word_of(DType::I32, {piece_of(pair[0], piece), piece_of(pair[1], piece)}));
    }
  }

  /// For a query or a key.
  void round_line(const Rounded& to, Place place, const Expr& line, const AlongK& element) {
    w_.loop("chunk", to.steps / kAmxSteps, [&](const Expr& chunk) {
      w_.vector(kAmxSteps, kAmxSteps, [&](const Expr& step) {
        round_step(to, place, line, chunk, step, depth_, element);
      });
    });
  }

  void add_keys(const Expr& first, const Expr& count) override {
    w_.loop("k", count, [&](const Expr& k) {
      round_line(keys_, &Rounded::in_panels, k,
                 [&](const Expr& d) { return of_key(kKey, first + k, d); });
    });
    const Expr chunks = ceil_div(count, kChunk);
    w_.loops({chunks, kAmxSteps}, [&](const Index& i) {
      w_.vector_loop(value_width(), kPanelWidth, [&](const Expr& e) {
        round_step(values_, &Rounded::in_panels, e, i[0], i[1], count,
                   [&](const Expr& k) { return of_key(kValue, first + k, e); });
      });
    });
    const Formula score_of = scorer(first, count);
    const Array products = w_.allocate("products", DType::F32, AmxSums::kMostRows * pitch());
    const Array decays = w_.allocate("decays", DType::F32, AmxSums::kMostRows);
    w_.loop("tile", ceil_div(query_count(), AmxSums::kMostRows), [&](const Expr& tile) {
      const Range rows{
          tile * AmxSums::kMostRows,
          w_.let("height", min(query_count() - tile * AmxSums::kMostRows, AmxSums::kMostRows))};
      multiply(queries_, rows, keys_, 2 * chunks, queries_.steps / kAmxSteps, products);
      exponentiate(rows, count, score_of, products, decays);
      multiply(weights_, {0, rows.count}, values_, width_ / kPanelWidth, chunks, products);
      w_.loop("row", rows.count, [&](const Expr& row) {
        w_.vector_loop(width_, kPanelWidth, [&](const Expr& e) {
          const Expr sum = sums_[(rows.first + row) * width_ + e];
          w_.store(sum, fma(sum, decays[row], products[row * pitch() + e]));
        });
      });
    });
  }

  /// Gives a score from its query, its key in the block, and their product. Whatever a mask gathers
  /// for each key, as transformers' mask of padding does, is first stored for all the queries.
  Formula scorer(const Expr& first, const Expr& count) {
    const Exprs at{counter("q", query_count()), counter("k", count),
                   variable("product", DType::F32)};
    const Expr whole = score(at[0], first + at[1], at[2]);
    const bool is_guarded = !nodes_of(whole, Kind::Guard).empty();
    ExprMap stored;
    for (const Expr& read : nodes_of(whole, Kind::Load)) {
      if (is_guarded || depends_on(read, at[0]) || stride_along(read.arg(1), at[1])) continue;
      const Array gathered = w_.allocate("gathered", read.type(), kKeysOnAmx);
      w_.vector_loop(count, kPanelWidth,
                     [&](const Expr& k) { w_.store(gathered[k], substitute(read, {{at[1], k}})); });
      stored.emplace(read, gathered[at[1]]);
    }
    return [at, rest = substitute(whole, stored)](const Index& values) {
      return substitute(rest, at, values);
    };
  }

  /// The distance between rows of products.
  Expr pitch() const { return odd_lines(std::max(kKeysOnAmx, width_) / kPanelWidth) * kPanelWidth; }

  void multiply(const Rounded& a, const Range& rows, const Rounded& b, const Expr& panels,
                const Expr& chunks, const Array& products) {
    const std::vector<PieceProduct> pairs = piece_products(a.is_split(), b.is_split());
    AmxSums::for_height(w_, rows.count, [&](int64_t height) {
      w_.unrolled_loop(panels, AmxSums::kMostPanels, [&](const Expr& panel, int64_t count) {
        const AmxSums sums(w_, instruction_, height, count);
        w_.loop("chunk", chunks, [&](const Expr& chunk) {
          const Expr step = chunk * kAmxSteps;
          sums.add(mapped(pairs, [&](const PieceProduct& pair) -> AmxSums::Product {
            return {[&](const Expr& row) { return a.in_rows(pair.left, rows.first + row, step); },
                    [&](int64_t p) {
                      return b.in_panels(pair.right, (panel + p) * kPanelWidth, step);
                    }};
          }));
        });
        sums.store([&](const Expr& row) { return products[row * pitch() + panel * kPanelWidth]; });
      });
    });
  }

  /// Turns products into weights. Each step has its own loop over the rows, so that one row's
  /// latency overlaps with the next one's work.
  void exponentiate(const Range& rows, const Expr& count, const Formula& score_of,
                    const Array& scores, const Array& decays) {
    const Expr chunks = ceil_div(count, kChunk);
    const Array shifts = w_.allocate("shifts", DType::F32, AmxSums::kMostRows * kPanelWidth);
    // The maximum ignores a NaN, which still makes the total NaN below.
    const auto larger = [](const Expr& most, const Expr& x) { return select(x > most, x, most); };
    w_.loop("row", rows.count, [&](const Expr& row) {
      const Array most{shifts.memory, row * kPanelWidth};
      w_.vector(kPanelWidth, kPanelWidth,
                [&](const Expr& lane) { w_.store(most[lane], maxima_[rows.first + row]); });
      w_.vector_loop(count, kPanelWidth, [&](const Expr& k) {
        const Expr element = scores[row * pitch() + k];
        const Expr x = w_.let("score", score_of({rows.first + row, k, element}));
        w_.store(element, x);
        w_.store(most[k % kPanelWidth], larger(most[k % kPanelWidth], x));
      });
      fill(scores, row * pitch() + count, -count % kChunk, -INFINITY);
    });
    fold_lanes(shifts, rows.count, larger);
    w_.vector_loop(rows.count, kPanelWidth, [&](const Expr& row) {
      const Expr maximum = w_.let("maximum", shifts[row]);
      w_.store(shifts[row], softmax_shift(maximum));
      w_.store(decays[row], softmax_weight(maxima_[rows.first + row] - shifts[row]));
      w_.store(maxima_[rows.first + row], maximum);
    });
    w_.loop("row", rows.count, [&](const Expr& row) {
      w_.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
        const Expr total = w_.cell("total", cast(DType::F32, 0));
        w_.loop("chunk", chunks, [&](const Expr& chunk) {
          const Exprs pair = mapped(sequence(0, 2), [&](int64_t half) {
            return w_.let(
                "weight",
                softmax_weight(scores[row * pitch() + chunk * kChunk + half * kAmxSteps + lane] -
                               shifts[row]));
          });
          w_.store(total, total + (pair[0] + pair[1]));
          for (const Piece piece : weights_.pieces) {
            const auto bits = [&](const Expr& x) {
              return bitcast(DType::I32, piece_of_weight(x, piece)) >> 16;
            };
            w_.store(weights_.in_rows(piece, row, chunk * kAmxSteps + lane),
                     word_of(DType::I32, mapped(pair, bits)));
          }
        });
        const Expr kept = totals_[(rows.first + row) * kPanelWidth + lane];
        w_.store(kept, fma(kept, decays[row], total));
      });
    });
  }

  /// Combines the 16 lanes of each row, and leaves the results at the start of the array. Halving
  /// all the rows together takes far fewer shuffles than a reduction for each. It can work in
  /// place, since each vector is read before it is written, and later ones read further on.
  void fold_lanes(const Array& lanes, const Expr& rows,
                  const std::function<Expr(const Expr&, const Expr&)>& combined) {
    for (int64_t left = kPanelWidth / 2; left > 0; left /= 2) {
      w_.vector_loop(rows * left, kPanelWidth, [&](const Expr& i) {
        w_.store(lanes[i], combined(lanes[2 * i], lanes[2 * i + 1]));
      });
    }
  }

  void finish(const Output& output) override {
    fold_lanes(totals_, query_count(), std::plus());
    w_.vector_loop(query_count(), kPanelWidth,
                   [&](const Expr& q) { w_.store(totals_[q], 1 / op_.divisor(totals_[q])); });
    w_.loop("q", query_count(), [&](const Expr& q) {
      w_.vector_loop(value_width(), kPanelWidth, [&](const Expr& e) {
        output(joined(row_of(q), {e}), sums_[q * width_ + e] * totals_[q]);
      });
    });
  }

  const DotInstruction& instruction_;
  const NumberFormat& format_;
  int64_t most_queries_, depth_;
  int64_t width_;  ///< Of the values, in whole panels.

  // Of the running task.
  Rounded queries_{}, keys_{}, weights_{}, values_{};
  Array sums_, maxima_;
  Array totals_;  ///< One for each query and lane.
};

}  // namespace

void write_tiled(const RoundedAttention& op, const Tiling& tiling) {
  if (!tiling.target.has_amx()) return write_tiled(static_cast<const Attention&>(op), tiling);
  with_tile_registers(tiling.w, [&] { AmxAttentionWriter(op, tiling).write(tiling.epilogue); });
}

}  // namespace flambeau
