// GEMM through shared memory. Quantised operands are decoded as they are loaded. A convolution's
// windows are gathered in the same way, which makes it an implicit GEMM.
//   a block for each tile of the result
//     for each stage of K           both operands go through shared memory
//       each thread                 its sums in registers, on tensor cores if the types allow
//     epilogue
// A product with few rows uses a GEMV. If the row count is dynamic, the kernel has both forms.
#include "expr/traverse.h"
#include "schedule/gpu/gemv.h"
#include "schedule/gpu/tile.h"

namespace flambeau::gpu {
namespace {

/// With fewer blocks than this, a large GPU has processors to spare.
constexpr int64_t kEnoughBlocks = 256;

class Gemm {
 public:
  Gemm(const Tiling& tiling, const Factors& factors)
      : tiling_(tiling),
        batch_(factors.batch),
        left_(factors.left.decoded()),
        right_(factors.right.decoded()),
        shape_(TileShape::choose(
            tiling.target, left_.dtype() == right_.dtype() ? left_.dtype() : widened(left_.dtype()),
            &factors.left.format() == &number_format("tf32"))) {
    if (proved(left_.size(-2) <= Gemv::kMostRows)) return;
    const Ints sides = size_of(shape_.sums()) > 4 ? Ints{32, 64} : Ints{32, 64, 128};
    Ints heights = sides;
    std::erase_if(heights, [&](int64_t rows) { return rows < shape_.least_rows(); });
    columns_ = guess(right_.size(-2)) <= sides[0] ? sides[0] : sides[1];
    if (guess(left_.size(-2)) <= heights[0]) shape_.rows = heights[0];
    if (guess(blocks()) >= 2 * kEnoughBlocks && guess(left_.size(-2)) >= heights.back()) {
      shape_.rows = heights.back();
    }
    shape_.rows = tiling.knobs.choose("tile_rows", shape_.rows, heights);
    columns_ = tiling.knobs.choose("tile_columns", columns_, sides);
  }

  int64_t threads() const { return shape_.threads; }
  Expr blocks() const { return element_count(tiles()); }

  void write(const ThreadId& id) const {
    const Index which = unflatten(id.block, tiles()), batch = part(which, 0, std::ssize(batch_));
    const Expr first_row = which.end()[-2] * shape_.rows, first_column = which.back() * columns_;
    const auto lines_from = [&](const Tensor& x, const Expr& first) {
      const auto read = [&](const Expr& line, const Expr& k) {
        return x(joined(batch, {first + line, k}));
      };
      return TileOperand{read, x.size(-2) - first, x.size(-1)};
    };
    const std::unique_ptr<Tile> tile = make_tile(tiling_, id.thread, shape_);
    const Fragment sums = tile->zeros("sums", columns_);
    tile->accumulate(sums, left_.size(-1), lines_from(left_, first_row),
                     lines_from(right_, first_column));
    tile->for_each(sums, [&](const Expr& r, const Expr& c) {
      const Expr row = first_row + tile->row(r), column = first_column + tile->column(c);
      tiling_.w.branch(row < left_.size(-2) && column < right_.size(-2),
                       [&] { tiling_.epilogue(joined(batch, {row, column}), sums(r, c)); });
    });
  }

 private:
  Shape tiles() const {
    return joined(batch_,
                  {ceil_div(left_.size(-2), shape_.rows), ceil_div(right_.size(-2), columns_)});
  }

  const Tiling& tiling_;
  Shape batch_;
  Tensor left_, right_;  ///< [batch..., lines, depth]
  TileShape shape_;
  int64_t columns_ = 64;
};

}  // namespace

void write_tiled(const Contraction& op, const Tiling& tiling) {
  if (op.grouped) return write_untiled(op.define(tiling.in), tiling);
  const Factors factors(op, tiling.in);
  const Gemm gemm(tiling, factors);
  const Gemv gemv(tiling, factors, gemm.threads());
  const Expr is_short = factors.left.lines() <= Gemv::kMostRows;
  const ThreadId id =
      launch(tiling.w, select(is_short, gemv.blocks(), gemm.blocks()), gemm.threads());
  tiling.w.branch(is_short, [&] { gemv.write(id); }, [&] { gemm.write(id); });
}

}  // namespace flambeau::gpu
