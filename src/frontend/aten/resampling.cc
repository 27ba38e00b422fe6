// Resizing images, and sampling them on a grid.
#include <cmath>
#include <numbers>
#include <utility>

#include "expr/traverse.h"
#include "frontend/aten/checks.h"
#include "frontend/aten/families.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"

namespace flambeau::aten {
namespace {

struct Tap {
  Expr position, weight;
};
using Taps = std::vector<Tap>;

/// Keys' cubic, which is 1 at 0 and 0 at every other whole number.
Expr cubic(const Expr& offset, double a) {
  const Expr t = abs(offset);
  return select(t <= 1, ((a + 2) * t - (a + 3)) * t * t + 1,
                select(t < 2, ((a * t - 5 * a) * t + 8 * a) * t - 4 * a, 0));
}

Taps linear_taps(const Expr& at) {
  return {{floor(at), 1 - (at - floor(at))}, {floor(at) + 1, at - floor(at)}};
}

Taps cubic_taps(const Expr& at) {
  return mapped(sequence(-1, 3),
                [&](int64_t k) { return Tap{floor(at) + k, cubic(at - floor(at) - k, -0.75)}; });
}

/// How one axis is resized.
struct Resize {
  Expr from, to;
  std::optional<double> factor;
  bool aligns_corners;
  DType real;

  /// Source pixels for each result pixel.
  Expr scale() const {
    if (aligns_corners) return select(to > 1, cast(real, from - 1) / cast(real, to - 1), 0);
    return factor ? cast(real, 1 / *factor) : cast(real, from) / cast(real, to);
  }
  Expr source(const Expr& i) const {
    return aligns_corners ? scale() * cast(real, i) : scale() * (cast(real, i) + 0.5) - 0.5;
  }
};

/// The element at `i`, from a function that reads the source along the same axis.
using Filter = std::function<Expr(const Resize&, const Expr& i, const Unary& read)>;

Expr weighted(const Taps& taps, const Unary& read) {
  const Exprs terms = mapped(
      taps, [&](const Tap& tap) { return tap.weight * widen(read(as_index(tap.position))); });
  return std::accumulate(terms.begin() + 1, terms.end(), terms[0]);
}

/// `keeps_multiples` says that a size which stays or doubles is taken for a factor of 1 or 2.
Filter nearest(double offset, const Expr& keeps_multiples = false) {
  return [=](const Resize& r, const Expr& i, const Unary& read) {
    for (const int64_t times : {1, 2, 4, 8}) {
      if (r.to == r.from * times && (!r.factor || *r.factor == static_cast<double>(times))) {
        return read(i / times);
      }
    }
    const Expr scaled = as_index(floor(cast(DType::F32, (cast(r.real, i) + offset) * r.scale())));
    return read(select(keeps_multiples && eq(r.to, r.from), i,
                       select(keeps_multiples && eq(r.to, 2 * r.from), i / 2, scaled)));
  };
}

Expr two_nearest(const Resize& r, const Expr& i, const Unary& read) {
  return select(eq(r.from, r.to), widen(read(i)), weighted(linear_taps(max(r.source(i), 0)), read));
}

Expr bicubic(const Resize& r, const Expr& i, const Unary& read) {
  return weighted(cubic_taps(r.source(i)), read);
}

/// The sum of `term` over the pixels in [low, high), each weighted by `weight(position)`.
Expr window_sum(const Resize& r, const Expr& low, const Expr& high, const Unary& weight,
                const Unary& term) {
  const Expr first = max(as_index(low), 0), count = max(min(as_index(high), r.from) - first, 0);
  return reduce_over(Combiner::Sum, {count}, [&](const Index& k) {
    return weight(cast(r.real, first + k[0])) * widen(term(first + k[0]));
  });
}

/// One axis of an antialiased resize. The windows and their weights are tables that every row
/// shares.
Tensor filter_axis(Builder& b, const Tensor& x, int64_t axis, const Resize& r, int64_t radius,
                   const Unary& kernel) {
  const Expr spread = max(r.scale(), 1), keeps = eq(r.from, r.to);
  const Expr most =
      2 * radius * max(ceil_div(r.from, max(r.to - (r.aligns_corners ? 1 : 0), 1)), 1) + 2;
  const auto centre = [&](const Index& i) { return r.scale() * (cast(r.real, i[0]) + 0.5); };
  const auto edges = [&](int64_t side) {
    return b.emit(compute({r.to}, [&](const Index& i) {
      const Expr edge = clamp(as_index(centre(i) + spread * (side * radius) + 0.5), 0, r.from);
      return cast(DType::I64, select(keeps, i[0] + (side + 1) / 2, edge));
    }));
  };
  const Tensor begins = edges(-1), ends = edges(1);
  const auto first = [&](const Expr& i) { return as_index(begins({i})); };
  const auto count = [&](const Expr& i) { return clamp(as_index(ends({i})) - first(i), 0, most); };
  const Tensor raw = b.emit(compute({r.to, most}, [&](const Index& i) {
    const Expr weight = kernel((cast(r.real, first(i[0]) + i[1]) - centre(i) + 0.5) / spread);
    return select(i[1] < count(i[0]), select(keeps, 1, weight), 0);
  }));
  const Tensor weights =
      b.emit(Tensor(raw.shape(), raw.element() / reduce(Combiner::Sum, raw, {1}).element()));
  return b.emit(compute(with(x.shape(), axis, r.to), [&](const Index& i) {
    return reduce_over(Combiner::Sum, {count(i[axis])}, [&](const Index& k) {
      return weights({i[axis], k[0]}) * widen(x(with(i, axis, first(i[axis]) + k[0])));
    });
  }));
}

Expr scaled_size(Builder& b, const Expr& size, const Expr& factor) {
  const Expr whole = cast(DType::Index, factor);
  if (proved(eq(as(factor, whole), factor))) return size * whole;
  return b.item(Tensor({}, cast(DType::I64, as(factor, size) * factor)), {0, Interval::kMax});
}

std::vector<Resize> resizes_of(Builder& b, Args& args, const Tensor& x) {
  const Exprs sizes = args.numbers("output_size"), factors = args.numbers("scale_factors");
  return mapped(sequence(2, x.rank()), [&](int64_t axis) {
    const std::string name = x.rank() == 3 ? "scales" : cat("scales_", "whd"[x.rank() - 1 - axis]);
    const std::optional<double> factor = args.has(name)    ? args.real(name)
                                         : factors.empty() ? std::nullopt
                                                           : factors.at(axis - 2).as_real();
    const Expr size =
        sizes.empty() ? scaled_size(b, x.size(axis), factors.at(axis - 2)) : sizes.at(axis - 2);
    return Resize{x.size(axis), size, factor, args.flag("align_corners"),
                  x.dtype() == DType::F64 ? DType::F64 : DType::F32};
  });
}

Tensor resize_by(Builder& b, const Tensor& given, const std::vector<Resize>& resizes,
                 const Filter& filter) {
  Tensor x = given;
  for (int64_t axis = x.rank() - 1; axis >= 2; --axis) {
    const Resize& r = resizes[axis - 2];
    if (!nodes_of(x.element(), Kind::Reduce).empty()) x = b.emit(x);
    x = compute(with(x.shape(), axis, r.to), [&](const Index& i) {
      return filter(r, i[axis], [&](const Expr& k) { return read_clamped(x, with(i, axis, k)); });
    });
  }
  return cast(given.dtype(), x);
}

Tensor image_of(Args& args, bool blends) {
  const Tensor x = args.tensor(args.either({"input", "self"}));
  if (blends && !is_float(x.dtype())) {
    refuse({"a floating image", std::string(long_name(x.dtype())), "convert it to float32 first"});
  }
  return x;
}

Convert resize(const Filter& filter, bool blends = true) {
  return [=](Builder& b, Args& args) {
    const Tensor x = image_of(args, blends);
    return resize_by(b, x, resizes_of(b, args, x), filter);
  };
}

// Vectors run across the axis that is filtered, so the image is turned for its second pass.
Convert antialiased(int64_t radius, const Unary& kernel) {
  return [=](Builder& b, Args& args) {
    const Tensor x = image_of(args, /*blends=*/true);
    const std::vector<Resize> resizes = resizes_of(b, args, x);
    const Tensor turned =
        b.emit(Copy(), {transpose(filter_axis(b, x, 2, resizes[0], radius, kernel), 2, 3)});
    return cast(x.dtype(), transpose(filter_axis(b, turned, 2, resizes[1], radius, kernel), 2, 3));
  };
}

// PyTorch has two kernels, which differ where a fractional factor leaves a size as it is or doubles
// it. One serves small images and channels-last ones, and the other all the rest.
Results resize_by_nearest(Builder& b, Args& args) {
  constexpr int64_t kSmallImage = 128, kFewestChannels = 4;
  const Tensor x = args.tensor(args.either({"input", "self"}));
  const std::vector<Resize> resizes = resizes_of(b, args, x);
  Expr kernels_differ = false;
  for (const Resize& r : resizes) {
    if (!r.factor || *r.factor == std::floor(*r.factor)) continue;
    kernels_differ = kernels_differ || (r.from > 1 && (eq(r.to, r.from) || eq(r.to, 2 * r.from)));
  }
  const Expr is_small =
      resizes.size() == 2 && resizes.front().to + resizes.back().to <= kSmallImage;
  const Expr layout_chooses = resizes.size() > 1 && x.size(1) >= kFewestChannels && !is_small;
  if (proved(kernels_differ && layout_chooses)) args.depend_on_strides();
  const Expr keeps_multiples = is_small || (layout_chooses && args.flag("self_is_channels_last"));
  return resize_by(b, x, resizes, nearest(0, !refuted(kernels_differ) && keeps_multiples));
}

// As OpenCV does it: by overlap if neither axis grows, and else between two neighbours. Its weights
// are float32 whatever the data, and it drops slivers.
Results resize_by_area(Builder& b, Args& args) {
  const std::vector<Resize> resizes =
      resizes_of(b, args, args.tensor(args.either({"input", "self"})));
  const Expr shrinks = resizes.at(0).scale() >= 1 && resizes.at(1).scale() >= 1;
  const auto single = [](const Expr& e) { return cast(DType::F64, cast(DType::F32, e)); };
  return resize([&](Resize r, const Expr& i, const Unary& read) {
    const DType real = std::exchange(r.real, DType::F64);
    const auto wide = [&](const Expr& k) { return cast(DType::F64, read(k)); };
    const Expr inverse = r.factor ? Expr(*r.factor) : cast(r.real, r.to) / cast(r.real, r.from),
               scale = 1 / inverse;
    const Expr low = cast(r.real, i) * scale, high = min(low + scale, cast(r.real, r.from));
    const auto share = [&](const Expr& k) {
      const Expr overlap = min(k + 1, high) - max(k, low);
      return select(overlap > 1e-3, single(overlap / (high - low)), 0);
    };
    const Expr beyond = max(single(cast(r.real, i + 1) - (floor(low) + 1) * inverse), 0);
    const Expr next = select(floor(low) < cast(r.real, r.from - 1), beyond - floor(beyond), 0);
    const Expr between = weighted({{floor(low), single(1 - next)}, {floor(low) + 1, next}}, wide);
    return cast(real, select(shrinks, window_sum(r, low, ceil(high), share, wide), between));
  })(b, args);
}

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

  /// Blends along the axes that `at` lacks.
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

// With many channels, it pays to put them last: each tap is then a vector, and not a gather.
Results grid_sample(Builder& b, Args& args) {
  constexpr int64_t kFewestChannels = 8;
  const Tensor x = args.tensor("input");
  const Expr pixels = element_count(part(x.shape(), 2)),
             samples = element_count(part(args.tensor("grid").shape(), 1, x.rank() - 1));
  if (guess(x.size(1)) < kFewestChannels || guess(samples) < guess(pixels) / 4) {
    return GridSampler(args, x).result();
  }
  const auto channels_last = [&](const Tensor& t) {
    return move_axis(b.emit(Copy(), {move_axis(t, 1, x.rank() - 1)}), x.rank() - 1, 1);
  };
  return channels_last(GridSampler(args, channels_last(x)).result());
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

Converters resampling() {
  const auto lanczos = [](const Expr& t) {
    const Expr angle = t * std::numbers::pi;
    return select(
        eq(t, 0), 1,
        select(abs(t) < 3, 3 * call("sin", {angle}) * call("sin", {angle / 3}) / square(angle), 0));
  };
  return {
      {"upsample_nearest1d upsample_nearest2d upsample_nearest3d", resize_by_nearest},
      {"_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
       resize(nearest(0.5), false)},
      {"upsample_linear1d upsample_bilinear2d upsample_trilinear3d", resize(two_nearest)},
      {"upsample_bicubic2d", resize(bicubic)},
      {"_upsample_bilinear2d_aa", antialiased(1, [](const Expr& t) { return max(1 - abs(t), 0); })},
      {"_upsample_bicubic2d_aa", antialiased(2, [](const Expr& t) { return cubic(t, -0.5); })},
      {"_upsample_lanczos2d_aa", antialiased(3, lanczos)},
      {"_upsample_inter_area2d", resize_by_area},
      {"grid_sampler grid_sampler_2d grid_sampler_3d", grid_sample},
      {"affine_grid_generator", affine_grid},
  };
}

}  // namespace flambeau::aten
