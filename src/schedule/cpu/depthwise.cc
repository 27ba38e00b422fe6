// Depthwise convolution over channels-last data.
//   parallel for each row of the result
//     for each run of neighbouring pixels
//       for each vector of channels          one accumulator for each pixel of the run
//         for each row of the window, and each channel of a group
//           each tap of that row             an element is loaded once for all the taps over it
//         epilogue                           one that quantises waits for a block of channels
#include "expr/traverse.h"
#include "loops/views.h"
#include "schedule/cpu/generators.h"

namespace flambeau {
namespace {

/// The longest run that the registers hold, or a shorter one if that wastes less of a row.
int64_t run_length(const Expr& width, const Tiling& tiling) {
  const int64_t most =
      tiling.knobs.choose("run", tiling.target.vector_registers >= 32 ? 8 : 4, {4, 8, 14});
  return width.as_int() ? constant(ceil_div(width, ceil_div(width, most))) : most;
}

}  // namespace

void write_tiled(const DepthwiseConv& op, const Tiling& tiling) {
  Writer& w = tiling.w;
  const Tensor data = widen(tiling.in[DepthwiseConv::kData]),
               weight = DepthwiseConv::grouped(widen(tiling.in[DepthwiseConv::kWeight]));
  const Expr& group = weight.size(2);
  const Shape shape = op.result_shape(data.shape(), weight.shape());
  const int64_t run = run_length(shape[2], tiling), taps = constant(weight.size(1));
  const Index task =
      w.tasks({shape[0], shape[1]}, element_count(shape) * weight.size(0) * taps * group);
  const int64_t block = tiling.epilogue.block(), stride = std::max(block, kPanelWidth);
  const Array results = w.allocate("results", data.dtype(), run * stride);
  const auto accumulate = [&](const Exprs& sums, const Expr& first, const Expr& channel,
                              const Index& k) {
    const Expr row = task[1] * op.strides[0] + k[0] * op.dilations[0] - op.padding[0];
    w.branch(in_range(row, data.size(1)), [&] {
      const Tensor line = compute({data.size(2)}, [&](const Index& x) {
        return data({task[0], row, x[0], channel / group * group + k[1]});
      });
      std::unordered_map<Expr, Expr> loaded;
      for (const int64_t tap : sequence(0, taps)) {
        const Expr factor = w.let("factor", weight({k[0], tap, k[1], channel}));
        for (const int64_t pixel : sequence(0, run)) {
          const Expr x = (first + pixel) * op.strides[1] + tap * op.dilations[1] - op.padding[1];
          if (!loaded.contains(x)) loaded.emplace(x, w.let("element", read_or(line, {x}, 0)));
          w.store(sums[pixel], combine(Combiner::Sum, sums[pixel], loaded.at(x) * factor));
        }
      }
    });
  };
  w.loop("run", ceil_div(shape[2], run), [&](const Expr& r) {
    const auto convolve = [&](const Expr& channel, const Expr& place) {
      const Exprs sums =
          mapped(sequence(0, run), [&](int64_t) { return w.cell("sum", cast(data.dtype(), 0)); });
      w.loops({weight.size(0), group},
              [&](const Index& k) { accumulate(sums, r * run, channel, k); });
      for (const int64_t pixel : sequence(0, run)) {
        w.store(results[pixel * stride + place], sums[pixel]);
      }
    };
    const auto result = [&](const Expr& pixel, const Expr& channel, const Expr& place) {
      return Epilogue::Element{{task[0], task[1], r * run + pixel, channel},
                               results[pixel * stride + place]};
    };
    const Expr pixels = min(shape[2] - r * run, run);
    if (block == 0) {
      return w.vector_loop(shape[3], kPanelWidth, [&](const Expr& first, const Expr& lane) {
        convolve(first + lane, lane);
        w.loop("pixel", pixels, [&](const Expr& pixel) {
          const auto [at, value] = result(pixel, first + lane, lane);
          tiling.epilogue(at, value);
        });
      });
    }
    w.loop("block", ceil_div(shape[3], block), [&](const Expr& b) {
      w.vector_loop(min(shape[3] - b * block, block), kPanelWidth,
                    [&](const Expr& first, const Expr& lane) {
                      convolve(b * block + first + lane, first + lane);
                    });
      w.loop("pixel", pixels, [&](const Expr& pixel) {
        tiling.epilogue.write_block(
            [&](const Expr& place) { return result(pixel, b * block + place, place); });
      });
    });
  });
}

}  // namespace flambeau
