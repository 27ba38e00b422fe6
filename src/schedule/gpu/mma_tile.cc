// Each warp has whole rows of the result, in the layout of loop IR's Mma. A row's statistics then
// need only shuffles, and a result is already laid out to be the next product's left operand, as in
// FlashAttention-2. Shared memory holds words of the operands, line by line.
#include <cmath>

#include "expr/dot.h"
#include "expr/traverse.h"
#include "schedule/gpu/tile.h"

namespace flambeau::gpu {
namespace {

/// The words along K that one Mma takes: a step.
constexpr int64_t kStepWords = 8;
/// The most steps in a stage. With the left operand in registers, the right one may take more
/// shared memory.
constexpr int64_t kMostSteps = 2, kMostStepsOfRight = 5;

/// Tensor cores drop the low 13 bits of a float32, so it is rounded first. A NaN is handled
/// separately, since the rounding's carry could turn it into a number.
Expr tf32_word(const Expr& x) {
  return select(is_nan(x), bitcast(DType::I32, cast(DType::F32, NAN)),
                (bitcast(DType::I32, x) + 0x1000) & ~0x1FFF);
}

class MmaTile : public Tile {
 public:
  using Tile::Tile;

  Expr row(const Expr& r) const override {
    return (thread_ / kWarpLanes * fragment_rows_ + r) * 8 + group();
  }
  Expr column(const Expr& c) const override { return c / 2 * 8 + thread_ % 4 * 2 + c % 2; }

  LeftOperand keep(const TileOperand& operand) override {
    const int64_t stage = steps_in_stage(operand.depth, kMostStepsOfRight) * step_depth();
    const int64_t columns =
        constant(ceil_div(operand.depth, stage)) * stage / shape_.lanes_in_row();
    const Fragment held{w_.allocate("held", shape_.factors, fragment_rows_ * columns),
                        fragment_rows_, columns};
    w_.loops({held.rows, columns / 4, 4}, [&](const Index& i) {
      const Expr c = i[1] * 4 + i[2];
      w_.store(held(i[0], c), guard(row(i[0]) < operand.lines && column(c) < operand.depth,
                                    operand.read(row(i[0]), column(c)), cast(shape_.factors, 0)));
    });
    return held;
  }

  void accumulate(const Fragment& sums, const Expr& depth, const LeftOperand& left,
                  const TileOperand& right) override {
    const auto* held = std::get_if<Fragment>(&left);
    const int64_t steps = steps_in_stage(depth, held != nullptr ? kMostStepsOfRight : kMostSteps);
    w_.loop("stage", ceil_div(depth, steps * step_depth()), [&](const Expr& number) {
      const Stage a = held != nullptr
                          ? Stage()
                          : fill("left", std::get<TileOperand>(left), shape_.rows, steps, number);
      const Stage b = fill("right", right, sums.columns * shape_.lanes_in_row(), steps, number);
      w_.barrier();
      w_.loop("step", steps, [&](const Expr& step) {
        const auto own = [&](const Expr& half) {
          return step * kStepWords + half * 4 + thread_ % 4;
        };
        const Fragment words{w_.allocate("words", DType::I32, sums.rows * 2), sums.rows, 2};
        for_each(words, [&](const Expr& r, const Expr& half) {
          w_.store(words(r, half), held != nullptr
                                       ? word_at(*held, r, (number * steps + step) * 4 + half * 2)
                                       : a(row(r), own(half)));
        });
        w_.loop("n", sums.columns / 2, [&](const Expr& n) {
          const Exprs column{w_.let("b", b(n * 8 + group(), own(0))),
                             w_.let("b", b(n * 8 + group(), own(1)))};
          w_.loop("m", sums.rows / 2, [&](const Expr& m) {
            const Expr r = 2 * m, c = 2 * n;
            w_.mma({shape_.factors,
                    {sums(r, c), sums(r, c + 1), sums(r + 1, c), sums(r + 1, c + 1)},
                    {words(r, 0), words(r + 1, 0), words(r, 1), words(r + 1, 1)},
                    column});
          });
        });
      });
      w_.barrier();
    });
  }

 private:
  struct Stage {
    Array words;
    int64_t pitch = 0;

    Expr operator()(const Expr& line, const Expr& word) const { return words[line * pitch + word]; }
  };

  Expr group() const { return thread_ % kWarpLanes / 4; }
  int64_t in_word() const { return size_of(DType::I32) / size_of(shape_.factors); }
  int64_t step_depth() const { return kStepWords * in_word(); }

  /// A fixed depth is cut into stages that waste little.
  int64_t steps_in_stage(const Expr& depth, int64_t most) const {
    const Expr steps = max(ceil_div(depth, step_depth()), 1);
    return steps.as_int() ? constant(ceil_div(steps, ceil_div(steps, most))) : most;
  }

  /// The word that starts at one of a fragment's elements.
  Expr word_at(const Fragment& x, const Expr& r, const Expr& c) const {
    if (in_word() == 1) return tf32_word(widen(x(r, c)));
    const auto bits = [&](const Expr& element) {
      return bitcast(DType::I16, cast(shape_.factors, element));
    };
    return word_of(DType::I32, {bits(x(r, c)), bits(x(r, c + 1))});
  }

  /// Four spare words in each line put the 32 words that a warp reads in different banks.
  Stage fill(const std::string& name, const TileOperand& operand, int64_t lines, int64_t steps,
             const Expr& number) {
    const int64_t pitch = steps * kStepWords + 4, depth = steps * step_depth();
    Stage stage{stage_memory(name, DType::I32, lines * pitch), pitch};
    for_each_piece(operand, lines, {number * depth, depth}, in_word(), [&](const Piece& piece) {
      w_.loops({piece.elements.rows, piece.elements.columns / in_word()}, [&](const Index& i) {
        w_.store(stage(piece.line + i[0], piece.k / in_word() + i[1]),
                 word_at(piece.elements, i[0], i[1] * in_word()));
      });
    });
    return stage;
  }
};

}  // namespace

std::unique_ptr<Tile> make_mma_tile(const Context& context, const Expr& thread,
                                    const TileShape& shape) {
  return std::make_unique<MmaTile>(context, thread, shape);
}

}  // namespace flambeau::gpu
