// Resizing images.
#include <cmath>
#include <numbers>
#include <utility>

#include "expr/traverse.h"
#include "frontend/aten/checks.h"
#include "frontend/aten/families.h"
#include "frontend/aten/support/promotion.h"
#include "frontend/aten/support/scalars.h"
#include "frontend/aten/support/taps.h"

namespace flambeau::aten {
namespace {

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

/// The source pixel that nearest resizing takes. PyTorch has two kernels, which differ in rare
/// cases: `of_small` is for small images and channels-last ones, and `of_large` for all the rest.
struct Nearest {
  Expr of_small, of_large;

  /// The kernels differ where a fractional factor leaves a size as it is, or doubles it.
  static Nearest by_corner(const Resize& r, const Expr& i) {
    const Expr scaled = below(cast(r.real, i) * r.scale());
    if (!r.factor || *r.factor == std::floor(*r.factor)) return {scaled, scaled};
    return {select(eq(r.to, r.from), i, select(eq(r.to, 2 * r.from), i / 2, scaled)), scaled};
  }

  /// The kernels round differently where a pixel's centre lies on the edge between two others.
  static Nearest by_centre(const Resize& r, const Expr& i) {
    const Expr centre = (cast(DType::F64, i) + 0.5) * cast(DType::F64, r.scale());
    return {below(centre), below(cast(DType::F64, max(cast(r.real, centre - 0.5), 0)) + 0.5)};
  }

  static Expr below(const Expr& position) { return as_index(floor(cast(DType::F32, position))); }
};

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

/// For each pixel along an axis of a result, the source pixels that it blends. Every row shares
/// these tables.
struct Footprints {
  Tensor begins, ends;
  Tensor weights;  ///< [result pixels, largest footprint]

  Expr first(const Expr& i) const { return as_index(begins({i})); }
  Expr count(const Expr& i) const {
    return clamp(as_index(ends({i})) - first(i), 0, weights.size(1));
  }

  Tensor apply(const Tensor& x, int64_t axis) const {
    return compute(with(x.shape(), axis, begins.size(0)), [&](const Index& i) {
      return reduce_over(Combiner::Sum, {count(i[axis])}, [&](const Index& k) {
        return weights({i[axis], k[0]}) *
               cast(weights.dtype(), x(with(i, axis, first(i[axis]) + k[0])));
      });
    });
  }
};

using MakeFootprints = std::function<Footprints(Builder&, const Resize&)>;

/// The kernel widens as the image shrinks.
MakeFootprints antialiasing(int64_t radius, const Unary& kernel) {
  return [=](Builder& b, const Resize& r) {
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
    Footprints f{edges(-1), edges(1), full({r.to, most}, false)};
    const Tensor raw = b.emit(compute({r.to, most}, [&](const Index& i) {
      const Expr weight =
          kernel((cast(r.real, f.first(i[0]) + i[1]) - centre(i) + 0.5) * (1 / spread));
      return select(i[1] < f.count(i[0]), select(keeps, 1, weight), 0);
    }));
    f.weights =
        b.emit(Tensor(raw.shape(), raw.element() / reduce(Combiner::Sum, raw, {1}).element()));
    return f;
  };
}

/// A tap beyond the border adds its weight to the border pixel.
MakeFootprints interpolating(const std::function<Taps(const Expr&)>& taps_at) {
  return [=](Builder& b, const Resize& r) {
    const auto taps = [&](const Index& i) {
      Taps all = taps_at(select(eq(r.from, r.to), cast(r.real, i[0]), r.source(i[0])));
      for (Tap& tap : all) tap.position = clamp(as_index(tap.position), 0, r.from - 1);
      return all;
    };
    const Taps each = taps(coordinates({r.to}));
    const auto table = [&](const Expr& e) { return b.emit(Tensor({r.to}, cast(DType::I64, e))); };
    const Tensor weights = compute({r.to, std::ssize(each)}, [&](const Index& i) {
      Expr sum = cast(r.real, 0);
      for (const Tap& tap : each) {
        sum = sum + select(eq(tap.position, each[0].position + i[1]), tap.weight, 0);
      }
      return sum;
    });
    return Footprints{table(each.front().position), table(each.back().position + 1),
                      b.emit(weights)};
  };
}

// As Pillow and PyTorch do it: the weights are int16s with as many fraction bits as fit, and each
// axis rounds to bytes.
Tensor blend_bytes(Builder& b, const Tensor& x, int64_t axis, Footprints f) {
  constexpr int64_t kMostBits = 22;
  const Tensor largest = b.emit(reshape(reduce(Combiner::Max, f.weights, {0, 1}), {}));
  const auto fits = [&](const Index& k) {
    const Expr scale = cast(DType::I32, 2) << cast(DType::I32, k[0]);
    return cast(DType::I32, largest.element() * cast(DType::F64, scale) + 0.5 < 1 << 15);
  };
  const Expr bits = b.emit(Tensor({}, reduce_over(Combiner::Sum, {kMostBits}, fits))).element();
  const Expr one = cast(DType::I32, 1) << bits;
  f.weights = b.emit(transform(f.weights, [&](const Expr& weight) {
    return cast(DType::I32, weight * cast(DType::F64, one) + select(weight < 0, -0.5, 0.5));
  }));
  return transform(f.apply(x, axis), [&](const Expr& sum) {
    return cast(DType::U8, clamp((sum + (one >> 1)) >> bits, 0, UINT8_MAX));
  });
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
    b.assume(x.size(axis) > 0, "cannot resize an image with no pixels");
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

Tensor image_of(Args& args) { return args.tensor(args.either({"input", "self"})); }

// Filtering is vectorised along the width, so the image is transposed to filter the width itself. A
// uint8 image is rounded after each axis, so its axes go in PyTorch's order: width first.
Convert separable(const MakeFootprints& footprints) {
  return [=](Builder& b, Args& args) -> Tensor {
    const Tensor x = image_of(args);
    std::vector<Resize> resizes = resizes_of(b, args, x);
    if (x.dtype() == DType::U8) resizes.at(0).real = resizes.at(1).real = DType::F64;
    const auto turned = [&](const Tensor& y) { return b.emit(Copy(), {transposed(y)}); };
    const Footprints down = footprints(b, resizes.at(0)), across = footprints(b, resizes.at(1));
    if (x.dtype() == DType::U8) {
      return blend_bytes(b, turned(b.emit(blend_bytes(b, turned(x), 2, across))), 2, down);
    }
    return cast(x.dtype(), transposed(b.emit(across.apply(turned(b.emit(down.apply(x, 2))), 2))));
  };
}

/// `for_bytes` handles uint8 images instead of `filter`.
Convert resize(const Filter& filter, const Convert& for_bytes) {
  return [=](Builder& b, Args& args) -> Results {
    const Tensor x = image_of(args);
    if (!is_float(x.dtype())) return for_bytes(b, args);
    return resize_by(b, x, resizes_of(b, args, x), filter);
  };
}

Results refuse_bytes(Builder& /*b*/, Args& args) {
  refuse({"a floating image", std::string(long_name(image_of(args).dtype())),
          "convert it to float32 first"});
}

Convert resize_by_nearest(Nearest (*nearest)(const Resize&, const Expr& i)) {
  return [=](Builder& b, Args& args) {
    constexpr int64_t kSmallImage = 128, kFewestChannels = 4;
    const Tensor x = image_of(args);
    const std::vector<Resize> resizes = resizes_of(b, args, x);
    const Expr is_small =
        resizes.size() == 2 && resizes.front().to + resizes.back().to <= kSmallImage;
    const Expr layout_chooses = resizes.size() > 1 && x.size(1) >= kFewestChannels && !is_small;
    const auto kernels_differ = [&](const Resize& r) {
      return std::ranges::any_of(sequence(0, r.to.as_int().value_or(0)), [&](int64_t i) {
        const auto [small, large] = nearest(r, i);
        return proved(ne(min(small, r.from - 1), min(large, r.from - 1)));
      });
    };
    if (proved(layout_chooses) && std::ranges::any_of(resizes, kernels_differ)) {
      args.depend_on_strides();
    }
    const Expr as_small = is_small || (layout_chooses && args.flag("self_is_channels_last"));
    return resize_by(b, x, resizes, [&](const Resize& r, const Expr& i, const Unary& read) {
      for (const int64_t times : {1, 2, 4, 8}) {
        if (r.to == r.from * times && (!r.factor || *r.factor == static_cast<double>(times))) {
          return read(i / times);
        }
      }
      const auto [small, large] = nearest(r, i);
      return read(select(as_small, small, large));
    });
  };
}

// As OpenCV's INTER_AREA: pixels are weighted by overlap if neither axis grows, and otherwise
// interpolated between two neighbours. The weights are float32 for any dtype, and tiny overlaps are
// dropped.
Results resize_by_area(Builder& b, Args& args) {
  const std::vector<Resize> resizes = resizes_of(b, args, image_of(args));
  const Expr shrinks = resizes.at(0).scale() >= 1 && resizes.at(1).scale() >= 1;
  const auto single = [](const Expr& e) { return cast(DType::F64, cast(DType::F32, e)); };
  return resize(
      [&](Resize r, const Expr& i, const Unary& read) {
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
        const Expr between =
            weighted({{floor(low), single(1 - next)}, {floor(low) + 1, next}}, wide);
        return cast(real, select(shrinks, window_sum(r, low, ceil(high), share, wide), between));
      },
      refuse_bytes)(b, args);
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
      {"upsample_nearest1d upsample_nearest2d upsample_nearest3d",
       resize_by_nearest(Nearest::by_corner)},
      {"_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
       resize_by_nearest(Nearest::by_centre)},
      {"upsample_linear1d upsample_trilinear3d", resize(two_nearest, refuse_bytes)},
      {"upsample_bilinear2d", resize(two_nearest, separable(interpolating([](const Expr& at) {
                                       return linear_taps(max(at, 0));
                                     })))},
      {"upsample_bicubic2d", resize(bicubic, separable(interpolating(cubic_taps)))},
      {"_upsample_bilinear2d_aa",
       separable(antialiasing(1, [](const Expr& t) { return max(1 - abs(t), 0); }))},
      {"_upsample_bicubic2d_aa",
       separable(antialiasing(2, [](const Expr& t) { return cubic(t, -0.5); }))},
      {"_upsample_lanczos2d_aa", separable(antialiasing(3, lanczos))},
      {"_upsample_inter_area2d", resize_by_area},
  };
}

}  // namespace flambeau::aten
