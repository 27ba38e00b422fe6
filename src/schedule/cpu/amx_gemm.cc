// The generator for contractions on AMX.
//   parallel for each block of MC rows and one or more tiles across
//     for each NR columns          so many that their panels of B fill a small part of L2
//       unpack B                   if it is stored as codes
//       for each 32 rows
//         copy the rows of A       unless they are evenly spaced, as a tile register needs
//         for each two panels
//           for each run of K      a scaled block, or else all of K
//             for each 16 steps    multiply, and prefetch a share of the next NR columns of B
//             scale the sums
//         epilogue
// Other panels are read in place, since 16 steps of a panel are just what a tile register holds.
// Both operands stream from L2, which nearly keeps up with the products, so K is not cut for L1.
#include <map>
#include <numeric>

#include "expr/polynomial.h"
#include "schedule/axes.h"
#include "schedule/cpu/amx.h"
#include "schedule/cpu/gemm.h"

namespace flambeau {
namespace {

constexpr int64_t kHeight = AmxSums::kMostRows, kPair = AmxSums::kMostPanels * kPanelWidth;

/// The steps that one sum covers.
Expr run_of(const Factors& factors) {
  return factors.block() == 0 ? factors.left.steps()
                              : factors.block() / factors.right.format().interleave;
}

/// Whether tile registers can load A from where it is.
bool is_loadable(const Factors& factors) {
  const Expr row = counter("row", factors.left.lines()), k = counter("k", factors.left.depth());
  const Index batch = mapped(factors.batch, [](const Expr& n) { return counter("batch", n); });
  return (run_of(factors) % kAmxSteps).is(0) &&
         std::ranges::all_of(factors.left.format().pieces(), [&](Piece piece) {
           const Expr any = factors.left.piece(piece).word(joined(batch, {row, k}));
           return any.kind() == Kind::Load && stride_along(any.arg(1), k) == Expr(1) &&
                  stride_along(any.arg(1), row);
         });
}

class AmxGemmWriter {
 public:
  AmxGemmWriter(const Tiling& tiling, const Factors& factors, const DotInstruction& instruction,
                const ResultBlock& block)
      : w_(tiling.w),
        instruction_(instruction),
        factors_(factors),
        block_(block),
        epilogue_(block.plain_epilogue(tiling.epilogue)),
        in_step_(factors.left.format().interleave),
        run_(run_of(factors)),
        runs_(is_scaled() ? block.plan().k / run_ : 1),
        chunks_(ceil_div(run_, kAmxSteps)),
        is_loadable_(is_loadable(factors)),
        keeps_copies_(!is_loadable_ && block.plan().width > block.tile().nr()),
        stride_(odd_lines(runs_ * chunks_) * kAmxSteps * in_step_) {
    const int64_t rows = keeps_copies_ ? block.most_rows() : kHeight;
    for (const Piece piece : pieces()) {
      copies_[piece] = w_.scratch("left", instruction.types.left, rows * stride_);
    }
  }

  void write() {
    if (factors_.right.format().codes != nullptr) unpack();
    w_.loop("tile", ceil_div(block_.rows(), kHeight), [&](const Expr& tile) {
      first_row_ = tile * kHeight;
      height_ = w_.let("height", min(block_.rows() - first_row_, kHeight));
      // A partial tile is copied, or its registers would be loaded from beyond A.
      w_.branch(
          is_loadable_ ? eq(height_, kHeight) : Expr(false),
          [&] { multiply(kHeight, /*is_copied=*/false); },
          [&] {
            w_.branch(keeps_copies_ ? block_.is_first_across() : Expr(true), [&] {
              for (const Piece piece : pieces()) copy(piece);
            });
            AmxSums::for_height(w_, height_, [&](int64_t rows) { multiply(rows, true); });
          });
      epilogue_.write(first_row_, height_);
    });
  }

 private:
  /// What one AmxSums covers.
  struct Run {
    Expr first_panel;
    int64_t panels;
    Expr number;
    bool is_copied;
  };

  std::vector<Piece> pieces() const { return factors_.left.format().pieces(); }
  bool is_scaled() const { return factors_.block() != 0; }

  /// Rows are counted from the first of the tile.
  Index in_a(const Expr& row, const Expr& position) const {
    return joined(block_.batch(), {block_.first_row() + first_row_ + row, position});
  }
  Index in_b(const Expr& panel, const Expr& lane, const Expr& position) const {
    return joined(block_.batch(), {block_.panel(panel) * kPanelWidth + lane, position});
  }
  Expr in_copy(Piece piece, const Expr& row, const Expr& position) const {
    return copies_.at(piece)[((keeps_copies_ ? first_row_ : 0) + row) * stride_ + position];
  }

  Expr word_of_b(Piece piece, const Expr& panel, const Expr& lane, const Expr& step) const {
    if (unpacked_) return (*unpacked_)[(panel * block_.plan().k + step) * kPanelWidth + lane];
    return factors_.right.piece(piece).word(in_b(panel, lane, step));
  }

  void unpack() {
    const Expr& steps = block_.plan().k;
    const int64_t in_round = factors_.right.format().steps_in_round();
    unpacked_ = w_.scratch("right", DType::I32, steps * block_.tile().nr());
    w_.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
      w_.loops({block_.tile().panels, steps / in_round}, [&](const Index& i) {
        const Exprs words = mapped(sequence(0, in_round), [&](int64_t step) {
          return w_.let("b", factors_.right.step(in_b(i[0], lane, i[1] * in_round + step)));
        });
        for (const int64_t step : sequence(0, in_round)) {
          w_.store(word_of_b(Piece::Whole, i[0], lane, i[1] * in_round + step), words[step]);
        }
      });
    });
  }

  /// Zeros fill out each run to a multiple of 16 steps. Rows past the tile's last are left as they
  /// are, since their sums are never used.
  void copy(Piece piece) {
    const int64_t lanes = kAmxSteps * in_step_;
    const Expr length = run_ * in_step_, padded = chunks_ * lanes;
    w_.loop("row", height_, [&](const Expr& row) {
      w_.loop("run", runs_, [&](const Expr& run) {
        w_.vector(-length % lanes, lanes, [&](const Expr& lane) {
          w_.store(in_copy(piece, row, run * padded + length + lane),
                   cast(instruction_.types.left, 0));
        });
      });
      const Expr k = counter("k", runs_ * length);
      const Expr place = is_scaled() ? k / length * padded + k % length : k;
      const Axes axes = split_and_coalesce(
          {{k}, {in_copy(piece, row, place), factors_.left.piece(piece).word(in_a(row, k))}});
      const Shape extents = axes.extents();
      w_.loops(without(extents, std::ssize(extents) - 1), [&](const Index& outer) {
        w_.vector_loop(extents.back(), lanes, [&](const Expr& inner) {
          const Exprs both = axes.at(joined(outer, {inner}));
          w_.store(both[0], both[1]);
        });
      });
    });
  }

  /// Fills the tile's totals.
  void multiply(int64_t rows, bool is_copied) {
    const auto pair = [&](const Expr& first_panel, int64_t panels) {
      w_.branch(first_panel * kPanelWidth < block_.columns(), [&] {
        w_.loop("run", runs_, [&](const Expr& run) {
          const Run place{first_panel, panels, run, is_copied};
          const AmxSums sums(w_, instruction_, rows, panels);
          add_run(sums, place);
          if (is_scaled()) return add_scaled(sums, place);
          sums.store(
              [&](const Expr& row) { return block_.total(0, row, first_panel * kPanelWidth); });
        });
      });
    };
    w_.unrolled_loop(block_.tile().panels, AmxSums::kMostPanels, pair);
  }

  void add_run(const AmxSums& sums, const Run& run) {
    const auto a = [&](Piece piece, const Expr& chunk) -> AmxSums::Rows {
      const Expr k = (run.number * chunks_ + chunk) * kAmxSteps * in_step_;
      return [=, this](const Expr& row) {
        return run.is_copied ? in_copy(piece, row, k)
                             : factors_.left.piece(piece).word(in_a(row, k));
      };
    };
    const auto b = [&](Piece piece, int64_t panel, const Expr& step, const Expr& lane) {
      return word_of_b(piece, run.first_panel + panel, lane, run.number * run_ + step);
    };
    const std::vector<PieceProduct> products = factors_.pieces();
    const Expr whole = run_ / kAmxSteps, rest = run_ % kAmxSteps;
    w_.loop("chunk", whole, [&](const Expr& chunk) {
      prefetch(run, chunk);
      sums.add(mapped(products, [&](const PieceProduct& each) -> AmxSums::Product {
        return {a(each.left, chunk),
                [&](int64_t p) { return b(each.right, p, chunk * kAmxSteps, 0); }};
      }));
    });
    // The last steps are copied, or the register would be loaded from beyond them.
    w_.branch(rest > 0, [&] {
      const Array last = w_.allocate("last", DType::I32, run.panels * kAmxSteps * kPanelWidth);
      for (const PieceProduct& each : products) {
        w_.loop("step", kAmxSteps, [&](const Expr& step) {
          w_.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
            for (const int64_t p : sequence(0, run.panels)) {
              w_.store(last[(p * kAmxSteps + step) * kPanelWidth + lane],
                       guard(step < rest, b(each.right, p, whole * kAmxSteps + step, lane), 0));
            }
          });
        });
        sums.add(
            {{a(each.left, whole), [&](int64_t p) { return last[p * kAmxSteps * kPanelWidth]; }}});
      }
    });
  }

  /// The next NR columns follow these in memory. Each step of each tile fetches its share of them.
  void prefetch(const Run& run, const Expr& chunk) {
    const ResultBlock::Plan& plan = block_.plan();
    if (proved(plan.n <= block_.tile().nr())) return;
    const Expr rows = plan.group ? block_.rows() : min(plan.m, block_.most_rows());
    const Expr pair = first_row_ / kHeight * ceil_div(block_.tile().panels, AmxSums::kMostPanels) +
                      run.first_panel / AmxSums::kMostPanels;
    const Encoding& encoding = factors_.right.encoding();
    for (const Part plane : encoding.planes()) {
      const int64_t in_word = encoding.span_of(plane) / in_step_;
      const Expr share =
          ceil_div(ceil_div(run.panels * kAmxSteps, in_word), max(ceil_div(rows, kHeight), 1));
      const Expr first = block_.tile().panels * plan.k / in_word +
                         ((pair * runs_ + run.number) * chunks_ + chunk) * share;
      const auto fetch = [&](const Expr& line, int64_t count) {
        for (const Piece piece : pieces()) {
          const Expr start = factors_.right.piece(piece).read(plane, in_b(0, 0, 0));
          for (const int64_t i : sequence(0, count)) {
            w_.prefetch(start, (first + line + i) * kPanelWidth);
          }
        }
      };
      w_.unrolled_loop(share, share.as_int().value_or(kUnrolledSteps), fetch);
    }
  }

  void add_scaled(const AmxSums& sums, const Run& run) {
    const Array stored = w_.allocate("sums", DType::I32, kHeight * kPair);
    sums.store([&](const Expr& row) { return stored[row * kPair]; });
    w_.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
      const auto add = [&](bool is_first) {
        w_.loop("row", height_, [&](const Expr& row) {
          const Exprs of_a = factors_.of_left_block(in_a(row, run.number));
          for (const int64_t p : sequence(0, run.panels)) {
            const Index at = in_b(run.first_panel + p, lane, run.number);
            const Expr sum =
                stored[row * kPair + p * kPanelWidth + lane] + factors_.start_of_sum(at);
            const Expr total = block_.total(0, row, (run.first_panel + p) * kPanelWidth + lane);
            w_.store(total, combine(Combiner::Sum, is_first ? cast(DType::F32, 0) : total,
                                    factors_.scaled(sum, of_a, at)));
          }
        });
      };
      w_.branch(eq(run.number, 0), [&] { add(true); }, [&] { add(false); });
    });
  }

  Writer& w_;
  const DotInstruction& instruction_;
  const Factors& factors_;
  const ResultBlock& block_;
  RowEpilogue epilogue_;
  int64_t in_step_;  ///< A's elements in one step.
  Expr run_, runs_;  ///< The steps that one sum covers, and the number of such runs in K.
  Expr chunks_;      ///< The number of 16 steps in a run, rounded up.
  bool is_loadable_;
  bool keeps_copies_;  ///< Whether A is copied once for all of a task's tiles across.
  Expr stride_;
  std::map<Piece, Array> copies_;
  std::optional<Array> unpacked_;
  Expr first_row_, height_;  ///< Of the running tile, in the block.
};

}  // namespace

const DotInstruction* amx_instruction(const Factors& factors, const Target& target) {
  const std::optional<DotTypes> dot = factors.dot();
  const Encoding& right = factors.right.encoding();
  // A checkpoint's short blocks would leave the tile registers half empty.
  const bool is_too_short = right.format->codes != nullptr && !(run_of(factors) % kAmxSteps).is(0);
  if (!dot || dot->rows() != 1 || right.packing != Packing::Panels || is_too_short) {
    return nullptr;
  }
  return target.find_dot({dot->left, dot->right, DotForm::Tile});
}

ResultBlock::Method amx_method(const Tiling& tiling, const Factors& factors,
                               const DotInstruction& instruction, ResultBlock::Plan plan) {
  // Of L2's 2 MB, a block of A takes most, and B's panels are there twice: in use, and arriving.
  constexpr int64_t kBytesOfA = 1400 << 10, kBytesOfB = 200 << 10;
  constexpr int64_t kMostRows = 512, kMostColumns = 256;
  // Copying A takes about half as long as multiplying it by two panels, so a task takes more.
  constexpr int64_t kColumnsForCopy = 128;
  // With few rows, only the columns can be divided among the threads.
  constexpr int64_t kTasksForOneTile = 16;
  const int64_t line_bytes = std::max<int64_t>(guess(plan.k), 1) * size_of(DType::I32) *
                             std::ssize(factors.left.format().pieces());
  const int64_t unit = plan.width != 0                 ? std::lcm(plan.width, kPair)
                       : proved(plan.n <= kPanelWidth) ? kPanelWidth
                                                       : kPair;
  int64_t columns = std::min(kBytesOfB / line_bytes, kMostColumns);
  if (!proved(plan.m > kHeight)) columns = std::min(columns, guess(plan.n) / kTasksForOneTile);
  const int64_t nr =
      even_share(plan.n, tiling.knobs.choose("columns", columns, {32, 64, 128, 256}), unit);
  plan.own_tile = {kHeight, nr / kPanelWidth};
  plan.width = is_loadable(factors) ? nr : even_share(plan.n, kColumnsForCopy, nr);
  plan.mc = std::clamp(kBytesOfA / line_bytes / kHeight * kHeight, 2 * kHeight, kMostRows);
  return {plan, [&](const ResultBlock& block) {
            with_tile_registers(
                tiling.w, [&] { AmxGemmWriter(tiling, factors, instruction, block).write(); });
          }};
}

}  // namespace flambeau
