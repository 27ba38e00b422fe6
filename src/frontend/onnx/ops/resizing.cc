// Resizing and sampling images.
#include "frontend/aten/support/taps.h"
#include "frontend/onnx/ops/families.h"

namespace flambeau::onnx {
namespace {

enum Interpolation : uint8_t { kNearest, kLinear, kCubic };
enum Mapping : uint8_t { kHalfPixel, kSymmetric, kPyTorch, kCorners, kAsymmetric, kShifted, kCrop };
enum Rounding : uint8_t { kHalfDown, kHalfUp, kDown, kUp };

Expr single(const Expr& e) { return cast(DType::F32, e); }

/// How one axis is resized. Positions are float32, as in ONNX Runtime, since that decides where
/// nearest resizing rounds.
struct ResizedAxis {
  int64_t axis;
  Expr from, to, scale;
  Expr length;  ///< The size that the scale gives, before it is rounded down.
  Expr begin = single(0), end = single(1);  ///< The region of interest, as shares of the axis.

  Expr source(Mapping mapping, const Expr& position) const {
    const Expr i = single(position), last = single(from - 1), centred = (i + 0.5) / scale - 0.5;
    switch (mapping) {
      case kSymmetric: return single(from) / 2 * (1 - single(to) / length) + centred;
      case kPyTorch: return select(to > 1, centred, 0);
      case kCorners: return select(to > 1, i * last / single(to - 1), 0);
      case kAsymmetric: return i / scale;
      case kShifted: return (i + 0.5) / scale;
      case kCrop:
        return select(to > 1, begin * last + i * (end - begin) * last / single(to - 1),
                      0.5 * (begin + end) * last);
      default: return centred;
    }
  }
};

class Resizer {
 public:
  explicit Resizer(Operation& op)
      : op_(op),
        is_old_(op.opset() < 11),
        interpolation_(
            op.text("mode") == "bilinear"
                ? kLinear
                : static_cast<Interpolation>(op.choice("mode", {"nearest", "linear", "cubic"}))),
        mapping_(is_old_ ? kAsymmetric
                         : static_cast<Mapping>(
                               op.choice("coordinate_transformation_mode",
                                         {"half_pixel", "half_pixel_symmetric",
                                          "pytorch_half_pixel", "align_corners", "asymmetric",
                                          "tf_half_pixel_for_nn", "tf_crop_and_resize"}))),
        rounding_(static_cast<Rounding>(op.choice(
            "nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}))),
        coefficient_(op.real("cubic_coeff_a", -0.75)),
        outside_(op.real("extrapolation_value", 0)),
        antialiases_(op.flag("antialias")),
        excludes_outside_(op.flag("exclude_outside")) {}

  Tensor result() {
    const Tensor given = op_.tensor(0);
    std::vector<ResizedAxis> axes = resized_axes(given);
    std::erase_if(axes, [&](const ResizedAxis& r) {
      return r.to == r.from && mapping_ != kCrop &&
             (r.scale.as_real() == 1 || r.scale == single(r.to) / single(r.from));
    });
    const bool blends = interpolation_ != kNearest;
    Tensor x = blends && !is_float(given.dtype()) ? cast(DType::F64, given) : given;
    for (auto r = axes.rbegin(); r != axes.rend(); ++r) {
      op_.b.assume(r->from > 0 || eq(r->to, 0), "cannot resize an axis with no elements");
      if (!nodes_of(x.element(), Kind::Reduce).empty()) x = op_.b.emit(x);
      x = compute(with(x.shape(), r->axis, r->to), [&](const Index& i) {
        const auto read = [&](const Expr& k) { return read_clamped(x, with(i, r->axis, k)); };
        return blends ? blend(*r, i[r->axis], widened(x.dtype()), read)
                      : read(nearest(*r, i[r->axis]));
      });
    }
    return compute(x.shape(), [&](const Index& i) {
      Expr value = x(i);
      for (const ResizedAxis& r : mapping_ == kCrop ? axes : std::vector<ResizedAxis>()) {
        const Expr at = r.source(kCrop, i[r.axis]);
        value = select(at < 0 || at > single(r.from - 1), cast(value.type(), outside_), value);
      }
      const DType dtype = given.dtype();
      return cast(dtype, blends && !is_float(dtype)
                             ? clamp(round(value), lowest_value(dtype), highest_value(dtype))
                             : value);
    });
  }

 private:
  bool has_elements(int64_t input) {
    return op_.has(input) && !element_count(op_.tensor(input).shape()).is(0);
  }

  Expr size_from(const Expr& real) {
    return max(op_.b.item(Tensor({}, cast(DType::I64, real)), {0, Interval::kMax}), 0);
  }

  std::vector<ResizedAxis> resized_axes(const Tensor& x) {
    const Ints axes =
        op_.has("axes") ? op_.axes("axes", std::nullopt, x.rank()) : aten::every_axis(x);
    const bool has_region = !is_old_ && has_elements(1) && mapping_ == kCrop;
    const bool has_scales = is_old_ || has_elements(2), has_sizes = !is_old_ && has_elements(3);
    require(has_scales != has_sizes, "expected either scales or sizes");
    const std::vector<double> listed = op_.reals("scales");
    const Exprs given = listed.empty() ? op_.numbers(is_old_      ? 1
                                                     : has_scales ? 2
                                                                  : 3)
                                       : Exprs(listed.begin(), listed.end());
    require(given.size() == axes.size(), "expected ", axes.size(), " scales or sizes, got ",
            given.size());
    std::vector<ResizedAxis> all = mapped(sequence(0, std::ssize(axes)), [&](int64_t k) {
      const Expr& from = x.size(axes[k]);
      if (has_scales) return scaled(axes[k], from, given[k]);
      const Expr to = checked_shape(op_.b, {given[k]})[0];
      const std::optional<int64_t> times = (to / from).as_int();
      return ResizedAxis{axes[k], from, to,
                         times && from * *times == to ? single(*times) : single(to) / single(from),
                         single(to)};
    });
    const int64_t policy =
        op_.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
    if (policy != 0 && has_sizes) {
      keep_aspect_ratio(all, policy == 1 ? Combiner::Min : Combiner::Max);
    }
    if (has_region) {
      const Tensor region =
          aten::view_as(op_.b, cast(DType::F32, op_.tensor(1)), {2, std::ssize(axes)});
      for (size_t k = 0; k < all.size(); ++k) {
        std::tie(all[k].begin, all[k].end) = std::pair(region({0, k}), region({1, k}));
      }
    }
    return all;
  }

  ResizedAxis scaled(int64_t axis, const Expr& from, const Expr& scale) {
    op_.b.assume(scale > 0 && scale < 1e9, "expected a positive scale");
    const Expr whole = cast(DType::Index, scale), length = single(from) * single(scale);
    const bool is_whole = proved(eq(aten::as(scale, whole), scale));
    return {axis, from, is_whole ? from * whole : size_from(length), single(scale), length};
  }

  void keep_aspect_ratio(std::vector<ResizedAxis>& all, Combiner combiner) {
    Expr scale = identity(combiner, DType::F32);
    for (const ResizedAxis& r : all) scale = combine(combiner, scale, r.scale);
    for (ResizedAxis& r : all) {
      r.scale = scale;
      r.length = scale * single(r.from);
      r.to = size_from(r.length + 0.5);
    }
  }

  Expr nearest(const ResizedAxis& r, const Expr& i) const {
    // Exact in integers, which also keeps the reads contiguous.
    const bool is_centred = mapping_ <= kPyTorch && rounding_ <= kHalfUp;
    const bool from_corner = mapping_ == kAsymmetric && (is_old_ || rounding_ == kDown);
    const Expr times = cast(DType::Index, r.scale);
    if ((is_centred || from_corner) && proved(eq(single(times), r.scale)) && proved(times > 0)) {
      return i / times;
    }
    const Expr at = r.source(mapping_, i);
    if (is_old_) return aten::as_index(select(r.scale < 1, ceil(at), floor(at)));
    return aten::as_index(
        std::array{ceil(at - 0.5), floor(at + 0.5), floor(at), ceil(at)}[rounding_]);
  }

  Expr blend(const ResizedAxis& r, const Expr& i, DType dtype, const aten::Unary& read) const {
    const Expr at = r.source(mapping_, i);
    const Expr narrowing = antialiases_ ? min(r.scale, 1) : single(1);
    const auto weight = [&](const Expr& pixel) {
      const Expr distance = (pixel - at) * narrowing;
      const Expr plain = interpolation_ == kLinear ? max(1 - abs(distance), 0)
                                                   : aten::cubic(distance, coefficient_);
      return cast(dtype, excludes_outside_ ? select(0 <= pixel && pixel < single(r.from), plain, 0)
                                           : plain);
    };
    const int64_t radius = interpolation_ == kLinear ? 1 : 2;
    const Expr reach =
        narrowing.as_real() == 1 ? Expr(radius) : radius * ceil_div(r.from, max(r.to, 1)) + 1;
    const auto total = [&](const aten::Unary& term) {
      const auto tap = [&](const Expr& k) { return term(floor(at) + single(k + 1 - reach)); };
      if (!reach.is(radius)) {
        return reduce_over(Combiner::Sum, {2 * reach}, [&](const Index& k) { return tap(k[0]); });
      }
      Expr sum = tap(0);
      for (int64_t k = 1; k < 2 * radius; ++k) sum = sum + tap(k);
      return sum;
    };
    const Expr sum = total(
        [&](const Expr& pixel) { return weight(pixel) * widen(read(aten::as_index(pixel))); });
    return antialiases_ || excludes_outside_ ? sum / total(weight) : sum;
  }

  Operation& op_;
  bool is_old_;  ///< Upsample, or Resize of opset 10.
  Interpolation interpolation_;
  Mapping mapping_;
  Rounding rounding_;
  double coefficient_, outside_;
  bool antialiases_, excludes_outside_;
};

Outputs sample_on_grid(Operation& op) {
  const Tensor x = op.tensor(0, 3), given = op.tensor(1, x.rank(), x.rank());
  const Tensor grid = aten::with_shape(
      op.b, given, with(with(given.shape(), 0, x.size(0)), x.rank() - 1, x.rank() - 2));
  const int64_t mode =
      op.choice("mode", {"linear", "nearest", "cubic", "bilinear", "nearest", "bicubic"}) % 3;
  const DType working = is_float(x.dtype()) ? x.dtype() : DType::F64;
  return cast(
      x.dtype(),
      op.aten("grid_sampler",
              {{"input", cast(working, x)},
               {"grid", cast(widened(working), grid)},
               {"interpolation_mode", mode},
               {"padding_mode", op.choice("padding_mode", {"zeros", "border", "reflection"})},
               {"align_corners", op.flag("align_corners")}}));
}

Outputs affine_grid(Operation& op) {
  const Shape shape = checked_shape(op.b, op.numbers(1));
  const int64_t axes = std::ssize(shape) - 2;
  require(axes > 0, "expected the sizes of a batch of images");
  return op.aten("affine_grid_generator",
                 {{"theta", aten::with_shape(op.b, op.tensor(0), {shape[0], axes, axes + 1})},
                  {"size", shape},
                  {"align_corners", op.flag("align_corners")}});
}

}  // namespace

Converters resizing() {
  return {
      {"Resize Upsample", [](Operation& op) { return Resizer(op).result(); }},
      {"GridSample ms.GridSample", sample_on_grid},
      {"AffineGrid", affine_grid},
  };
}

}  // namespace flambeau::onnx
