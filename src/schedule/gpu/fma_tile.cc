// The block's threads form a square grid, and each has every kSide-th row and column of the result.
#include "schedule/gpu/tile.h"

namespace flambeau::gpu {
namespace {

/// The side of the grid of threads, and also the depth of a stage.
constexpr int64_t kSide = 16;
static_assert(kSide * kSide == kBlockThreads);

class FmaTile : public Tile {
 public:
  using Tile::Tile;

  Expr row(const Expr& r) const override { return r * kSide + thread_ / kSide; }
  Expr column(const Expr& c) const override { return c * kSide + thread_ % kSide; }

  // Each stage is summed separately, which shortens the chain of additions and so reduces its
  // error.
  void accumulate(const Fragment& sums, const Expr& depth, const LeftOperand& left,
                  const TileOperand& right) override {
    const Stage a = stage("left", shape_.rows), b = stage("right", sums.columns * kSide);
    w_.loop("stage", ceil_div(depth, kSide), [&](const Expr& number) {
      std::visit([&](const auto& operand) { fill(a, operand, number); }, left);
      fill(b, right, number);
      w_.barrier();
      const Fragment partial = zeros("partial", b.lines);
      w_.loop("k", kSide, [&](const Expr& k) {
        for_each(partial, [&](const Expr& r, const Expr& c) {
          const Expr x = a(row(r), k), y = b(column(c), k), sum = partial(r, c);
          w_.store(sum, is_float(sum.type()) ? fma(x, y, sum) : x * y + sum);
        });
      });
      for_each(sums, [&](const Expr& r, const Expr& c) {
        w_.store(sums(r, c), sums(r, c) + partial(r, c));
      });
      w_.barrier();
    });
  }

 private:
  /// Two spare elements put the threads of a warp in different banks, whichever way they write.
  struct Stage {
    Array elements;
    int64_t lines;

    Expr operator()(const Expr& line, const Expr& k) const {
      return elements[k * (lines + 2) + line];
    }
  };

  Stage stage(const std::string& name, int64_t lines) {
    return {stage_memory(name, shape_.factors, kSide * (lines + 2)), lines};
  }

  void fill(const Stage& to, const TileOperand& operand, const Expr& number) const {
    for_each_piece(operand, to.lines, {number * kSide, kSide}, 1, [&](const Piece& piece) {
      for_each(piece.elements, [&](const Expr& l, const Expr& d) {
        w_.store(to(piece.line + l, piece.k + d), widen(piece.elements(l, d)));
      });
    });
  }

  void fill(const Stage& to, const Fragment& held, const Expr& number) const {
    w_.loop("r", held.rows,
            [&](const Expr& r) { w_.store(to(row(r), column(0)), held(r, number)); });
  }
};

}  // namespace

std::unique_ptr<Tile> make_fma_tile(const Context& context, const Expr& thread,
                                    const TileShape& shape) {
  return std::make_unique<FmaTile>(context, thread, shape);
}

}  // namespace flambeau::gpu
