// Sampling images on a grid.
#include "expr/traverse.h"
#include "frontend/aten/families.h"
#include "frontend/aten/support/taps.h"

namespace flambeau::aten {
namespace {

class GridSampler {
 public:
  GridSampler(Args& args, Tensor x)
      : x_(std::move(x)),
        grid_(widen(args.tensor("grid"))),
        mode_(args.integer("interpolation_mode")),
        padding_(args.integer("padding_mode")),
        aligns_corners_(args.flag("align_corners")) {}

  Tensor result() const {
    return compute(joined(part(x_.shape(), 0, 2), part(grid_.shape(), 1, x_.rank() - 1)),
                   [&](const Index& i) { return cast(x_.dtype(), sample(i, part(i, 0, 2))); });
  }

 private:
  static constexpr int64_t kNearest = 1, kCubic = 2, kZeros = 0, kReflection = 2;

  /// Interpolates along the remaining axes. `at` holds the coordinates that are already chosen.
  Expr sample(const Index& i, const Index& at) const {
    const int64_t axis = std::ssize(at);
    if (axis == x_.rank()) return widen(read_or(x_, at, 0));
    const Expr size = cast(grid_.dtype(), x_.size(axis)),
               unit = grid_(joined(without(i, 1), {x_.rank() - 1 - axis}));
    const Expr place =
        aligns_corners_ ? (unit + 1) * ((size - 1) / 2) : (unit + 1) * (size / 2) - 0.5;
    Taps taps = mode_ == kCubic     ? cubic_taps(place)
                : mode_ == kNearest ? Taps{{round(folded(place, size)), 1}}
                                    : linear_taps(folded(place, size));
    for (Tap& tap : taps) {
      tap.position = clamp(mode_ == kCubic ? folded(tap.position, size) : tap.position, -1, size);
    }
    return weighted(taps, [&](const Expr& k) { return sample(i, joined(at, {k})); });
  }

  Expr folded(Expr place, const Expr& size) const {
    if (padding_ == kZeros) return place;
    if (padding_ == kReflection) {
      const double low = aligns_corners_ ? 0 : -0.5;
      const Expr period = 2 * (aligns_corners_ ? size - 1 : size),
                 rest = call("fmod", {abs(place - low), period});
      place = select(period > 0, min(rest, period - rest) + low, 0);
    }
    return clamp(place, 0, size - 1);
  }

  Tensor x_, grid_;
  int64_t mode_, padding_;
  bool aligns_corners_;
};

// With many channels, it pays to put them last.
Results grid_sample(Builder& b, Args& args) {
  constexpr int64_t kFewestChannels = 8;
  const Tensor x = args.tensor("input");
  const Expr pixels = element_count(part(x.shape(), 2)),
             samples = element_count(part(args.tensor("grid").shape(), 1, x.rank() - 1));
  b.assume(pixels > 0, "cannot sample an image with no pixels");
  if (guess(x.size(1)) < kFewestChannels || guess(samples) < guess(pixels) / 4) {
    return GridSampler(args, x).result();
  }
  return channels_last(b, GridSampler(args, channels_last(b, x)).result());
}

Results affine_grid(Builder& /*b*/, Args& args) {
  const Tensor theta = args.tensor("theta");
  const Shape space = part(args.numbers("size"), 2);
  const int64_t axes = std::ssize(space), corners = args.flag("align_corners") ? 1 : 0;
  return compute(joined(joined({theta.size(0)}, space), {axes}), [&](const Index& i) {
    Expr sum = widen(theta({i[0], i.back(), axes}));
    for (int64_t d = 0; d < axes; ++d) {
      const Expr unit = as(sum, 2 * i[1 + d] + 1 - space[d]) / as(sum, max(space[d] - corners, 1));
      sum = sum + unit * widen(theta({i[0], i.back(), axes - 1 - d}));
    }
    return cast(theta.dtype(), sum);
  });
}

}  // namespace

Converters grids() {
  return {
      {"grid_sampler grid_sampler_2d grid_sampler_3d", grid_sample},
      {"affine_grid_generator", affine_grid},
  };
}

}  // namespace flambeau::aten
