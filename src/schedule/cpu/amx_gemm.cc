// The generator for contractions on AMX.
//   parallel for each block of MC rows and several panels
//     copy the rows of A           a tile register loads only rows that are evenly spaced
//     for each two panels
//       for each 32 rows
//         for each run of K        a scaled block, or else all of K
//           for each 16 steps      multiply, and prefetch a share of the next two panels
//           scale the sums
//         epilogue
// B's panels are read in place, since 16 steps of a panel are just what a tile register holds.
#include "schedule/axes.h"
#include "schedule/cpu/amx.h"
#include "schedule/cpu/gemm.h"

namespace flambeau {
namespace {

/// Null if the target has none for these operands.
const DotInstruction* amx_instruction(const Factors& factors, const Target& target) {
  const std::optional<DotTypes> dot = factors.dot();
  const Encoding& right = factors.right.encoding();
  if (!dot || dot->rows() != 1 || right.packing != Packing::Panels ||
      right.format->stored_bits != 0) {
    return nullptr;
  }
  return target.find_dot({dot->left, dot->right, DotForm::Tile});
}

class AmxGemmWriter {
 public:
  AmxGemmWriter(const Tiling& tiling, const Factors& factors, const ResultBlock& block)
      : w_(tiling.w),
        instruction_(*amx_instruction(factors, tiling.target)),
        factors_(factors),
        block_(block),
        epilogue_(block.plain_epilogue(tiling.epilogue)),
        run_(is_scaled() ? factors.block() / factors.right.format().interleave : block.plan().k),
        runs_(is_scaled() ? block.plan().k / run_ : 1),
        chunks_(ceil_div(run_, kAmxSteps)),
        entry_(factors.left.word(in_a(0, 0)).type()),
        in_step_(size_of(DType::I32) / size_of(entry_)),
        // Rows of an odd number of cache lines do not compete for the same sets of the cache.
        stride_((runs_ * chunks_ / 2 * 2 + 1) * kAmxSteps * in_step_),
        a_(w_.scratch("left", entry_, block.most_rows() * stride_)) {}

  void write() {
    w_.branch(block_.is_first_across(), [&] { copy_a(); });
    AmxSums::for_rows(w_, block_.rows(), [&](const Expr& first_row, int64_t rows) {
      const Expr count = w_.let("height", min(block_.rows() - first_row, rows));
      if (is_scaled()) {
        block_.clear(0, first_row, count);
        w_.loop("run", runs_, [&](const Expr& run) {
          add_scaled(multiply(first_row, rows, run), first_row, count, run);
        });
      } else {
        multiply(first_row, rows, 0).store([&](const Expr& row, const Expr& column) {
          return block_.total(0, first_row + row, column);
        });
      }
      epilogue_.write(first_row, count);
    });
  }

 private:
  bool is_scaled() const { return factors_.block() != 0; }
  int64_t panels() const { return block_.tile().panels; }

  Index in_a(const Expr& row, const Expr& position) const {
    return joined(block_.batch(), {block_.first_row() + row, position});
  }
  Index in_b(int64_t panel, const Expr& lane, const Expr& position) const {
    return joined(block_.batch(), {block_.panel(panel) * kPanelWidth + lane, position});
  }

  /// Zeros fill out each run to a multiple of 16 steps. Rows past the block's last are left as they
  /// are, since their sums are never used.
  void copy_a() {
    const Expr length = run_ * in_step_, padded = chunks_ * kAmxSteps * in_step_;
    const int64_t lanes = kAmxSteps * in_step_;
    w_.loop("row", block_.rows(), [&](const Expr& row) {
      const Expr k = counter("k", runs_ * length);
      const Expr place = is_scaled() ? k / length * padded + k % length : k;
      const Axes axes =
          split_and_coalesce({{k}, {a_[row * stride_ + place], factors_.left.word(in_a(row, k))}});
      const Shape extents = axes.extents();
      w_.loops(without(extents, std::ssize(extents) - 1), [&](const Index& outer) {
        w_.vector_loop(extents.back(), lanes, [&](const Expr& inner) {
          const Exprs both = axes.at(joined(outer, {inner}));
          w_.store(both[0], both[1]);
        });
      });
      w_.loop("run", runs_, [&](const Expr& run) {
        w_.vector(-length % lanes, lanes, [&](const Expr& lane) {
          w_.store(a_[row * stride_ + run * padded + length + lane], cast(entry_, 0));
        });
      });
    });
  }

  AmxSums multiply(const Expr& first_row, int64_t rows, const Expr& run) {
    AmxSums sums(w_, instruction_, rows, panels());
    const auto a = [&](const Expr& chunk) {
      return [&, chunk](const Expr& row, const Expr& /*column*/) {
        return a_[(first_row + row) * stride_ + (run * chunks_ + chunk) * kAmxSteps * in_step_];
      };
    };
    const auto b = [&](int64_t panel, const Expr& step, const Expr& lane) {
      return factors_.right.word(in_b(panel, lane, run * run_ + step));
    };
    const Expr whole = run_ / kAmxSteps, rest = run_ % kAmxSteps;
    w_.loop("chunk", whole, [&](const Expr& chunk) {
      for (const int64_t p : sequence(0, panels())) prefetch(b(p, chunk * kAmxSteps, 0), first_row);
      sums.add(a(chunk), [&](int64_t p) { return b(p, chunk * kAmxSteps, 0); });
    });
    // The last steps are copied, or the register would be loaded from beyond them.
    w_.branch(rest > 0, [&] {
      const Array last = w_.allocate("last", DType::I32, panels() * kAmxSteps * kPanelWidth);
      w_.loop("step", kAmxSteps, [&](const Expr& step) {
        w_.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
          for (const int64_t p : sequence(0, panels())) {
            w_.store(last[(p * kAmxSteps + step) * kPanelWidth + lane],
                     guard(step < rest, b(p, whole * kAmxSteps + step, lane), 0));
          }
        });
      });
      sums.add(a(whole), [&](int64_t p) { return last[p * kAmxSteps * kPanelWidth]; });
    });
    return sums;
  }

  /// Each 32 rows fetch a share of the steps at `word`, from the panel that comes next in its
  /// place.
  void prefetch(const Expr& word, const Expr& first_row) {
    const Expr share = ceil_div(kAmxSteps, max(ceil_div(block_.rows(), AmxSums::kMostRows), 1));
    const Expr first = panels() * block_.plan().k + first_row / AmxSums::kMostRows * share;
    w_.loop("step", share,
            [&](const Expr& step) { w_.prefetch(word, (first + step) * kPanelWidth); });
  }

  void add_scaled(const AmxSums& sums, const Expr& first_row, const Expr& count, const Expr& run) {
    const int64_t width = block_.tile().nr();
    const Array stored = w_.allocate("sums", DType::I32, AmxSums::kMostRows * width);
    sums.store([&](const Expr& row, const Expr& column) { return stored[row * width + column]; });
    w_.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
      w_.loop("row", count, [&](const Expr& row) {
        const Expr scale = factors_.left.scale(in_a(first_row + row, run));
        for (const int64_t p : sequence(0, panels())) {
          const Expr column = p * kPanelWidth + lane;
          const Index at = in_b(p, lane, run);
          const Expr sum = stored[row * width + column] + factors_.start_of_sum(at);
          const Expr total = block_.total(0, first_row + row, column);
          w_.store(total, combine(Combiner::Sum, total, factors_.scaled(sum, scale, at)));
        }
      });
    });
  }

  Writer& w_;
  const DotInstruction& instruction_;
  const Factors& factors_;
  const ResultBlock& block_;
  RowEpilogue epilogue_;
  Expr run_, runs_;  ///< The steps that one sum covers, and the number of such runs in K.
  Expr chunks_;      ///< The number of 16 steps in a run, rounded up.
  DType entry_;      ///< A is stored as bytes, or as words.
  int64_t in_step_;  ///< A's entries in one step.
  Expr stride_;
  Array a_;
};

}  // namespace

bool suits_amx(const Factors& factors, const Target& target) {
  return amx_instruction(factors, target) != nullptr;
}

void write_amx_gemm(const Tiling& tiling, const Factors& factors, ResultBlock::Plan plan) {
  // Copying A takes about half as long as multiplying it by two panels, so a task takes more.
  constexpr int64_t kUsualColumns = 128, kMostRows = 128,
                    kPair = AmxSums::kMostPanels * kPanelWidth;
  plan.dot = amx_instruction(factors, tiling.target)->types;
  plan.mc = kMostRows;
  if (plan.width == 0) {
    const int64_t most = tiling.knobs.choose("columns", kUsualColumns, {64, 128, 256, 512});
    const int64_t n = std::max<int64_t>(plan.n.as_int().value_or(most), 1);
    plan.width =
        n <= kPanelWidth ? kPanelWidth : constant(ceil_div(n, ceil_div(n, most) * kPair)) * kPair;
  }
  with_amx(tiling.w, [&] {
    ResultBlock::for_each(tiling, plan, [&](const ResultBlock& block) {
      AmxGemmWriter(tiling, factors, block).write();
    });
  });
}

}  // namespace flambeau
