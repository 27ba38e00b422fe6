// Direct convolution over channels-last data, with the filters across the lanes.
//   parallel for each share of the filters, and each row of the result or stretch of a long row
//     for each run of neighbouring pixels
//       for each vector of filters           one accumulator for each pixel of the run
//         for each row of the window, and each channel of a group
//           load the taps of that row
//           for each element under the run   load it once, for all the taps over it
//         epilogue                           if it quantises, after a whole block of filters
#include <map>

#include "expr/traverse.h"
#include "loops/views.h"
#include "schedule/cpu/generators.h"

namespace flambeau {
namespace {

/// A row of the window with more taps than fit in registers is taken in pieces.
constexpr int64_t kMostTaps = 16, kTapsInPiece = 5;
constexpr int64_t kFiltersInTask = 128, kRunsInTask = 32;

class DirectConvWriter {
 public:
  DirectConvWriter(const DirectConv& op, const Tiling& tiling)
      : w_(tiling.w),
        op_(op),
        tiling_(tiling),
        data_(widen(tiling.in[DirectConv::kData])),
        shape_(op.result_shape(data_.shape())),
        width_(constant(op.weight[3])),
        taps_(width_ <= kMostTaps ? width_
                                  : constant(ceil_div(width_, ceil_div(width_, kTapsInPiece)))),
        lanes_(lanes()),
        run_(run_length()) {}

  void write() {
    const Expr work = element_count(shape_) * element_count(op_.taps()) / 2;
    const int64_t block = tiling_.epilogue.block();
    const Expr runs = ceil_div(shape_[2], run_);
    // A task's weights should stay in the cache for the next row.
    const bool shares = block == 0 && !op_.weight[1].is(1) && !proved(shape_[3] <= kFiltersInTask);
    const Index task = w_.tasks({shares ? ceil_div(shape_[3], kFiltersInTask) : 1, shape_[0],
                                 shape_[1], ceil_div(runs, kRunsInTask)},
                                work);
    const Expr first_filter = task[0] * kFiltersInTask, first_run = task[3] * kRunsInTask;
    const Expr filters = shares ? min(shape_[3] - first_filter, kFiltersInTask) : shape_[3];
    image_ = task[1];
    row_ = task[2];
    pitch_ = std::max(block, lanes_);
    results_ = w_.allocate("results", data_.dtype(), run_ * pitch_);
    w_.loop("run", min(runs - first_run, kRunsInTask), [&](const Expr& r) {
      // The last run overlaps the one before, so that only padding is ever out of bounds.
      first_pixel_ = w_.let("first", min((first_run + r) * run_, max(shape_[2] - run_, 0)));
      if (block != 0) return write_blocks(block);
      w_.vector_loop(filters, lanes_, [&](const Expr& i) {
        convolve(first_filter + i, i % lanes_);
        w_.loop("pixel", pixels(), [&](const Expr& pixel) {
          const auto [at, value] = result(pixel, first_filter + i, i % lanes_);
          tiling_.epilogue(at, value);
        });
      });
    });
  }

 private:
  /// A vector that lies within one group reads one element for all its lanes.
  int64_t lanes() const {
    constexpr int64_t kHalf = DirectConv::kFewestLanes;
    const Expr in_group = op_.weight[0] / (data_.size(3) / op_.weight[1]);
    const bool halves_fit = (in_group % kPanelWidth).is(kHalf) || proved(shape_[3] <= kHalf);
    return halves_fit ? kHalf : std::max<int64_t>(tiling_.target.vector_bytes / 4, kHalf);
  }

  /// The longest run of pixels whose sums fit in registers, or a shorter one if that wastes less of
  /// a row.
  int64_t run_length() const {
    constexpr int64_t kShortest = 4, kLongest = 14;
    const Target& target = tiling_.target;
    const int64_t vectors =
        target.vector_registers * target.vector_bytes / (lanes_ * size_of(data_.dtype()));
    const int64_t room =
        vectors - taps_ - std::min<int64_t>(taps_, 3);  // Less the taps, and elements.
    const int64_t most =
        tiling_.knobs.choose("run", std::clamp(room, kShortest, kLongest), {4, 8, 14});
    const Expr& width = shape_[2];
    return width.as_int() ? constant(ceil_div(width, ceil_div(width, most))) : most;
  }

  void write_blocks(int64_t block) {
    w_.loop("block", ceil_div(shape_[3], block), [&](const Expr& b) {
      w_.vector_loop(min(shape_[3] - b * block, block), lanes_,
                     [&](const Expr& place) { convolve(b * block + place, place); });
      w_.loop("pixel", pixels(), [&](const Expr& pixel) {
        tiling_.epilogue.write_block(
            [&](const Expr& place) { return result(pixel, b * block + place, place); });
      });
    });
  }

  void convolve(const Expr& filter, const Expr& place) {
    const Exprs sums =
        mapped(sequence(0, run_), [&](int64_t) { return w_.cell("sum", cast(data_.dtype(), 0)); });
    w_.loop("down", op_.weight[2], [&](const Expr& down) {
      const Expr row = row_ * op_.strides[0] + down * op_.dilations[0] - op_.padding[0];
      w_.branch(in_range(row, data_.size(1)), [&] {
        w_.loop("channel", op_.weight[1], [&](const Expr& k) {
          const Expr channel = op_.first_channel(tiling_.in, filter) + k;
          const Tensor line = compute(
              {data_.size(2)}, [&](const Index& x) { return data_({image_, row, x[0], channel}); });
          const auto add_piece = [&](const Expr& first_tap, int64_t count) {
            const auto factor = [&](int64_t tap) {
              return w_.let("factor", op_.factor(tiling_.in, filter, {down, k, first_tap + tap}));
            };
            w_.branch(taps_ == width_ ? Expr(true) : touches(line, first_tap, count),
                      [&] { add_line(sums, mapped(sequence(0, count), factor), line, first_tap); });
          };
          w_.loop("piece", width_ / taps_, [&](const Expr& i) { add_piece(i * taps_, taps_); });
          if (width_ % taps_ != 0) add_piece(width_ / taps_ * taps_, width_ % taps_);
        });
      });
    });
    for (const int64_t pixel : sequence(0, run_)) {
      w_.store(results_[pixel * pitch_ + place], sums[pixel]);
    }
  }

  /// Where in a line the run's first pixel has that tap.
  Expr start_of(const Expr& tap) const {
    return first_pixel_ * op_.strides[1] + tap * op_.dilations[1] - op_.padding[1];
  }

  /// Whether any of these taps lies inside the line, for any pixel of the run.
  Expr touches(const Tensor& line, const Expr& first_tap, int64_t count) const {
    return start_of(first_tap) < line.size(0) &&
           start_of(first_tap + count - 1) + (run_ - 1) * op_.strides[1] >= 0;
  }

  void add_line(const Exprs& sums, const Exprs& factors, const Tensor& line,
                const Expr& first_tap) {
    std::map<int64_t, std::vector<std::pair<int64_t, int64_t>>>
        uses;  // Pixels and taps, by offset.
    for (const int64_t pixel : sequence(0, run_)) {
      for (const int64_t tap : sequence(0, std::ssize(factors))) {
        uses[pixel * op_.strides[1] + tap * op_.dilations[1]].emplace_back(pixel, tap);
      }
    }
    const auto place = [&](int64_t offset) { return start_of(first_tap) + offset; };
    const auto is_inside = [&](int64_t offset) { return in_range(place(offset), line.size(0)); };
    // Elements that need a bounds test are loaded first. A branch among the multiply-adds would
    // make LLVM spill registers.
    const auto add = [&](const Ints& tested) {
      std::map<int64_t, Expr> loaded;
      for (const int64_t offset : tested) {
        loaded[offset] = w_.let("element", read_or(line, {place(offset)}, 0));
      }
      for (const auto& [offset, pairs] : uses) {
        const Expr element =
            loaded.contains(offset) ? loaded[offset] : w_.let("element", line({place(offset)}));
        for (const auto& [pixel, tap] : pairs) {
          w_.store(sums[pixel], combine(Combiner::Sum, sums[pixel], element * factors[tap]));
        }
      }
    };
    Ints doubtful = mapped(uses, [](const auto& use) { return use.first; });
    std::erase_if(doubtful, [&](int64_t offset) { return proved(is_inside(offset)); });
    if (std::ssize(doubtful) < taps_) return add(doubtful);
    w_.branch(
        is_inside(doubtful.front()) && is_inside(doubtful.back()), [&] { add({}); },
        [&] { add(doubtful); });
  }

  Expr pixels() const { return min(shape_[2], run_); }
  Epilogue::Element result(const Expr& pixel, const Expr& filter, const Expr& place) const {
    return {{image_, row_, first_pixel_ + pixel, filter}, results_[pixel * pitch_ + place]};
  }

  Writer& w_;
  const DirectConv& op_;
  const Tiling& tiling_;
  Tensor data_;
  Shape shape_;
  int64_t width_, taps_;  ///< Of a row of the window, and of a piece of that row.
  int64_t lanes_, run_;

  // Of the running task.
  Expr image_, row_, first_pixel_;
  int64_t pitch_ = 0;  ///< The stride between pixels in `results_`.
  Array results_;
};

}  // namespace

void write_tiled(const DirectConv& op, const Tiling& tiling) {
  DirectConvWriter(op, tiling).write();
}

}  // namespace flambeau
