// torchvision's operators for detectors.
#include <cfloat>

#include "frontend/aten/families.h"
#include "frontend/aten/support/indexing.h"
#include "frontend/aten/support/taps.h"

namespace flambeau::aten {
namespace {

Results suppress(Builder& b, Args& args) {
  const Tensor scores = args.tensor("scores");
  const Tensor boxes = with_shape(b, widen(args.tensor("dets")), {scores.size(0), 4});
  const Tensor order = b.emit(Argsort{0, /*descending=*/true}, {scores});
  const Value kept =
      b.emit(Nms{args.real("iou_threshold")}, {transposed(take_along(boxes, 0, order))});
  return take_along(order, 0, true_offsets(b, kept));
}

/// In position-sensitive pooling, each bin reads channels of its own.
enum class Channels : uint8_t { Shared, ByBin };

/// What the RoI pooling operators share. A region is an image index, followed by a box.
class Regions {
 public:
  Regions(Builder& b, Args& args, Channels kind)
      : dtype_(args.tensor("input").dtype()),
        images_(channels_last(b, widen(args.tensor("input")))),
        rois_(with_shape(b, widen(args.tensor("rois")), {args.tensor("rois").size(0), 5})),
        numbers_(
            b.emit(checked_positions(b, cast(DType::I64, pick(rois_, 1, 0)), images_.size(0)))),
        scale_(args.real("spatial_scale")),
        bins_{args.number("pooled_height"), args.number("pooled_width")},
        kind_(kind) {
    b.assume(size(0) > 0 && size(1) > 0, "cannot pool an image with no pixels");
    b.assume(eq(images_.size(1) % channels_in_group(), 0),
             "expected a multiple of as many channels as there are bins");
  }

  // `i` indexes the result: [region, channel, row, column]. `axis` is 0 for y, and 1 for x.

  Expr edge(const Index& i, int64_t axis, int64_t side) const {
    return rois_({i[0], 2 - axis + 2 * side}) * scale_;
  }
  Expr bins(int64_t axis) const { return cast(rois_.dtype(), bins_[axis]); }
  const Expr& size(int64_t axis) const { return images_.size(2 + axis); }
  Expr pixel(const Index& i, const Expr& row, const Expr& column) const {
    const Expr bin = kind_ == Channels::ByBin ? flatten(part(i, 2), bins_) : 0;
    return read_clamped(
        images_, {as_index(numbers_({i[0]})), i[1] * channels_in_group() + bin, row, column});
  }
  Tensor pool(Builder& b, const Formula& bin) const {
    const Shape shape = joined({rois_.size(0), images_.size(1) / channels_in_group()}, bins_);
    return cast(dtype_, channels_last(b, compute(shape, bin)));
  }

 private:
  Expr channels_in_group() const { return kind_ == Channels::ByBin ? element_count(bins_) : 1; }

  DType dtype_;
  Tensor images_, rois_, numbers_;
  double scale_;
  Shape bins_;
  Channels kind_;
};

Results align_regions(Channels kind, Builder& b, Args& args) {
  const Regions regions(b, args, kind);
  const int64_t ratio = args.integer("sampling_ratio");
  const bool is_aligned = kind == Channels::ByBin || args.flag("aligned");
  return regions.pool(b, [&](const Index& i) {
    Exprs starts, steps, counts;
    for (const int64_t axis : {0, 1}) {
      const auto edge = [&](int64_t side) {
        return regions.edge(i, axis, side) - (is_aligned ? 0.5 : 0);
      };
      const Expr bin =
          (is_aligned ? edge(1) - edge(0) : max(edge(1) - edge(0), 1)) / regions.bins(axis);
      starts.push_back(edge(0) + as(bin, i[2 + axis]) * bin);
      steps.push_back(bin);
      counts.push_back(ratio > 0 ? ratio : max(as_index(ceil(bin)), 0));
    }
    const Expr sum = reduce_over(Combiner::Sum, counts, [&](const Index& k) {
      Expr is_near = true;
      const std::vector<Taps> taps = mapped(sequence(0, 2), [&](int64_t axis) {
        const Expr& step = steps[axis];
        const Expr at = starts[axis] + (as(step, k[axis]) + 0.5) * step / as(step, counts[axis]);
        const Expr size = as(step, regions.size(axis));
        is_near = is_near && !(at < -1 || at > size);
        return linear_taps(clamp(at, 0, size - 1));
      });
      const Expr sample = weighted(taps[0], [&](const Expr& row) {
        return weighted(taps[1], [&](const Expr& column) { return regions.pixel(i, row, column); });
      });
      return select(is_near, sample, 0);
    });
    return sum / as(sum, max(element_count(counts), kind == Channels::Shared ? 1 : 0));
  });
}

// RoI max pooling. It ignores NaN, and an empty bin gives zero.
Results pool_regions(Builder& b, Args& args) {
  const Regions regions(b, args, Channels::Shared);
  return regions.pool(b, [&](const Index& i) {
    Exprs starts, counts;
    for (const int64_t axis : {0, 1}) {
      const auto edge = [&](int64_t side) {
        const Expr x = regions.edge(i, axis, side);
        return trunc(x) + trunc(2 * (x - trunc(x)));  // Halves round away from zero.
      };
      const Expr bin = max(edge(1) - edge(0) + 1, 1) / regions.bins(axis);
      const auto inside = [&](const Expr& at) {
        return clamp(as_index(at + edge(0)), 0, regions.size(axis));
      };
      starts.push_back(inside(floor(as(bin, i[2 + axis]) * bin)));
      counts.push_back(max(inside(ceil(as(bin, i[2 + axis] + 1) * bin)) - starts.back(), 0));
    }
    const Expr peak = reduce_over(Combiner::Max, counts, [&](const Index& k) {
      const Expr x = regions.pixel(i, starts[0] + k[0], starts[1] + k[1]);
      return select(x > -FLT_MAX, x, -FLT_MAX);
    });
    return select(eq(element_count(counts), 0), 0, peak);
  });
}

// The samples of each window become the channels of a 1x1 convolution.
Results deformable_convolution(Builder& b, Args& args) {
  const Tensor x = channels_last(b, args.tensor("input")), weight = args.tensor("weight");
  const int64_t groups = args.integer("groups"), offset_groups = args.integer("offset_groups");
  require(groups > 0 && offset_groups > 0, "expected at least one group");
  b.assume(eq(x.size(1), groups * weight.size(1)) && eq(x.size(1) % offset_groups, 0),
           "expected the image's channels to suit the weight and the groups of offsets");
  const auto setting = [&](const char* name, int64_t axis) {
    return args.number(cat(name, "_", "hw"[axis]));
  };
  const Shape window = part(weight.shape(), 2);
  const Shape space = mapped(sequence(0, 2), [&](int64_t axis) {
    const Expr span = setting("dilation", axis) * (window[axis] - 1) + 1;
    return (x.size(2 + axis) + 2 * setting("pad", axis) - span) / setting("stride", axis) + 1;
  });
  const auto for_each_tap = [&](const char* name, int64_t count) {
    const Shape leading{x.size(0), count * offset_groups * element_count(window)};
    return with_shape(b, widen(args.tensor(name)), joined(leading, space));
  };
  const bool is_masked = args.flag("use_mask");
  const Tensor offsets = for_each_tap("offset", 2);
  const Tensor mask = is_masked ? for_each_tap("mask", 1) : args.tensor("mask");
  const Shape pixels = joined({x.size(0)}, space);
  const Expr channels_for_offset = x.size(1) / offset_groups;
  const Expr depth = element_count(part(weight.shape(), 1));
  // [image, row, column, tap, channel]
  const Tensor samples =
      b.emit(compute(joined(pixels, {element_count(window), x.size(1)}), [&](const Index& i) {
        const Expr tap = i[4] / channels_for_offset * element_count(window) + i[3];
        const std::vector<Taps> taps = mapped(sequence(0, 2), [&](int64_t axis) {
          const Expr shift = offsets({i[0], 2 * tap + axis, i[1], i[2]});
          const Expr plain = i[1 + axis] * setting("stride", axis) - setting("pad", axis) +
                             unflatten(i[3], window)[axis] * setting("dilation", axis);
          return linear_taps(clamp(as(shift, plain) + shift, -2, as(shift, x.size(2 + axis))));
        });
        const Expr sample = weighted(taps[0], [&](const Expr& row) {
          return weighted(taps[1], [&](const Expr& column) {
            return read_or(x, {i[0], i[4], row, column}, 0);
          });
        });
        return cast(x.dtype(), is_masked ? mask({i[0], tap, i[1], i[2]}) * sample : sample);
      }));
  const Tensor by_group =
      transpose(reshape(samples, joined(pixels, {samples.size(3), groups, weight.size(1)})), 3, 4);
  return convert_as(
      "conv2d", b,
      {{"input", {move_axis(reshape(by_group, joined(pixels, {groups * depth})), 3, 1)}},
       {"weight", {reshape(move_axis(weight, 1, 3), {weight.size(0), depth, 1, 1})}},
       {"bias", {args.tensor("bias")}},
       {"groups", {Expr(groups)}}});
}

}  // namespace

Converters detection() {
  return {
      {"torchvision.nms", suppress},
      {"torchvision.roi_align", std::bind_front(align_regions, Channels::Shared)},
      {"torchvision.ps_roi_align", std::bind_front(align_regions, Channels::ByBin)},
      {"torchvision.roi_pool", pool_regions},
      {"torchvision.deform_conv2d", deformable_convolution},
  };
}

}  // namespace flambeau::aten
