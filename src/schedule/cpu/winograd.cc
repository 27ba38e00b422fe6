// The products and the output transform of Winograd's method.
//   parallel for each block of squares and of filters
//     for each point                 a matmul over the channels, unless every square is direct
//     for each square and panel
//       its pixels                   by the output transform or, if it is direct, tap by tap
//       epilogue
#include "loops/reduction.h"
#include "schedule/cpu/gemm.h"
#include "schedule/cpu/generators.h"

namespace flambeau {
namespace {

class WinogradWriter {
 public:
  WinogradWriter(const WinogradProduct& op, const Tiling& tiling, const ResultBlock& block)
      : w_(tiling.w),
        op_(op),
        tiling_(tiling),
        method_(op.side),
        windows_(tiling.in[WinogradProduct::kWindows]),
        direct_(tiling.in[WinogradProduct::kDirect]),
        taps_(tiling.in[WinogradProduct::kTaps]),
        block_(block),
        pixels_(w_.allocate("pixels", DType::F32, op.side * op.side * kPanelWidth)) {}

  void write() {
    const Expr all_direct = reduce_over(Combiner::Min, {block_.rows()},
                                        [&](const Index& row) { return is_direct(row[0]); });
    w_.branch(!lower_reductions(w_, all_direct, Reductions::Serial),
              [&] { write_gemm(tiling_, Factors(op_.contraction(), tiling_.in), block_); });
    w_.loop("row", block_.rows(), [&](const Expr& row) { finish_square(row); });
  }

 private:
  Expr is_direct(const Expr& row) const { return direct_({block_.first_row() + row}); }
  Expr pixel(const Expr& position, const Expr& lane) const {
    return pixels_[position * kPanelWidth + lane];
  }

  void finish_square(const Expr& row) {
    const Index square = unflatten(block_.first_row() + row, method_.squares(op_.shape));
    const Expr image = w_.let("image", square[0]);
    const Expr top = w_.let("top", square[1] * op_.side),
               left = w_.let("left", square[2] * op_.side);
    block_.for_panels([&](const Expr& start) {
      w_.branch(
          is_direct(row), [&] { sum_taps(row, start); }, [&] { transform_points(row, start); });
      w_.loops({min(op_.shape[1] - top, op_.side), min(op_.shape[2] - left, op_.side)},
               [&](const Index& i) {
                 block_.for_columns(start, [&](const Expr& lane, const Expr& column) {
                   tiling_.epilogue({image, top + i[0], left + i[1], column},
                                    pixel(i[0] * op_.side + i[1], lane));
                 });
               });
    });
  }

  void transform_points(const Expr& row, const Expr& start) {
    w_.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
      const Exprs points = mapped(sequence(0, method_.span() * method_.span()), [&](int64_t point) {
        return w_.let("point", block_.total(point, row, start + lane));
      });
      int64_t position = 0;
      for (const Expr& value : method_.to_pixels(points)) w_.store(pixel(position++, lane), value);
    });
  }

  /// Four pixels at a time are one register tile.
  void sum_taps(const Expr& row, const Expr& start) {
    const int64_t side = op_.side, count = side * side;
    const Expr square = block_.first_row() + row, panel = block_.panel(0) + start / kPanelWidth;
    w_.vector_loop(count * kPanelWidth, kPanelWidth, [&](const Expr& first, const Expr& lane) {
      w_.store(pixels_[first + lane], cast(DType::F32, 0));
    });
    w_.loop("tap", 9, [&](const Expr& tap) {
      write_tiles(
          w_, {.mr = 4, .panels = 1},
          {
              .dtype = DType::F32,
              .m = count,
              .remainder_hint = count,
              .k = {windows_.size(2)},
              .a =
                  [&](const Expr& p, const Index& channel) {
                    return windows_(
                        {method_.point_under(p / side, p % side, tap), square, channel[0]});
                  },
              .b = [&](const Index& channel, int64_t,
                       const Expr& lane) { return taps_({tap, panel, channel[0], lane}); },
              .store = [&](const Expr& p, const Expr& lane, const Expr& sum,
                           const Index&) { w_.store(pixel(p, lane), pixel(p, lane) + sum); },
          });
    });
  }

  Writer& w_;
  const WinogradProduct& op_;
  const Tiling& tiling_;
  Winograd method_;
  const Tensor &windows_, &direct_, &taps_;
  const ResultBlock& block_;
  Array pixels_;  ///< Those of one square, for one panel of filters.
};

}  // namespace

void write_tiled(const WinogradProduct& op, const Tiling& tiling) {
  // MC, in squares. The totals of all their 36 points take at most 280 KB, and so stay in L2.
  constexpr int64_t kMostSquares = 24;
  const Tensor& windows = tiling.in[WinogradProduct::kWindows];
  // A small image has few squares, so its tasks must come from its filters.
  const ResultBlock::Plan plan{.dtype = DType::F32,
                               .batches = {},
                               .matrices = {windows.size(0)},
                               .m = windows.size(1),
                               .k = windows.size(2),
                               .n = op.shape[3],
                               .mc = kMostSquares,
                               .may_narrow = true};
  ResultBlock::for_each(
      tiling, plan, [&](const ResultBlock& block) { WinogradWriter(op, tiling, block).write(); });
}

}  // namespace flambeau
