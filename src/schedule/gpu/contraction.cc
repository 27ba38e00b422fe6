// GEMM through shared memory. Narrow operands are decoded as they are loaded.
//   a block for each 64 x 64 tile of the result
//     for each slice of K           both operands go through shared memory
//       each thread                 4 x 4 sums in registers
//     epilogue
// A GEMV, of a few rows, cannot fill a tile and need only read the right operand fast, so it goes
// to the generator for rows.
#include "loops/views.h"
#include "schedule/gpu/generators.h"
#include "schedule/gpu/rows.h"
#include "schedule/gpu/tile.h"

namespace flambeau::gpu {
namespace {

constexpr int64_t kFragmentSide = 4, kTileSide = kFragmentSide * kSide;
constexpr int64_t kMostRowsOfGemv = 4;

Shape tiles_of(const Shape& result) {
  const int64_t batch = std::ssize(result) - 2;
  return joined(part(result, 0, batch),
                {ceil_div(result[batch], kTileSide), ceil_div(result.back(), kTileSide)});
}

/// The operands are [batch..., lines, depth].
void write_tile(const Tiling& tiling, const ThreadId& id, const Shape& result, const Tensor& left,
                const Tensor& right) {
  Writer& w = tiling.w;
  const Index which = unflatten(id.block, tiles_of(result));
  const Index batch = part(which, 0, left.rank() - 2);
  const Expr first_row = which.end()[-2] * kTileSide, first_column = which.back() * kTileSide;
  const auto lines_from = [&](const Tensor& x, const Expr& first) {
    return TileOperand::in_order([&](const Expr& line, const Expr& k) {
      return guard(first + line < x.size(-2), x(joined(batch, {first + line, k})),
                   cast(x.dtype(), 0));
    });
  };
  const Tile tile(w, id.thread, left.dtype(), kFragmentSide, kFragmentSide);
  const Fragment sums = tile.zeros("sums", kFragmentSide);
  tile.accumulate(sums, left.size(-1), lines_from(left, first_row),
                  lines_from(right, first_column));
  tile.for_each(sums, [&](const Expr& r, const Expr& c) {
    const Expr row = first_row + tile.row(r), column = first_column + tile.column(c);
    w.branch(row < left.size(-2) && column < right.size(-2),
             [&] { tiling.epilogue(joined(batch, {row, column}), sums(r, c)); });
  });
}

void write_product(const Tiling& tiling, const Tensor& left, const Tensor& right) {
  const Tensor result = Matmul{true}.define({left, right});
  const Rows gemv(result, std::identity());
  const Expr is_short = left.size(-2) <= kMostRowsOfGemv;
  const ThreadId id =
      launch(tiling.w, select(is_short, gemv.blocks(), element_count(tiles_of(result.shape()))));
  tiling.w.branch(
      is_short, [&] { gemv.write(tiling.w, id, tiling.epilogue); },
      [&] { write_tile(tiling, id, result.shape(), widen(left), widen(right)); });
}

}  // namespace

void write_tiled(const Contraction& op, const Tiling& tiling) {
  if (op.grouped) return write_untiled(op.define(tiling.in), tiling);
  const Factors factors(op, tiling.in);
  write_product(tiling, factors.left.decoded(), factors.right.decoded());
}

}  // namespace flambeau::gpu
