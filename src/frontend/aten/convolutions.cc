// Convolutions, and unfold and fold (im2col and col2im).
#include "expr/traverse.h"
#include "frontend/aten/families.h"
#include "frontend/aten/products.h"

namespace flambeau::aten {
namespace {

Conv geometry(Args& args, int64_t axes, bool has_padding = true) {
  return {args.per_axis("stride", axes, {1}),
          has_padding ? args.per_axis("padding", axes, {0}) : Ints(axes),
          args.per_axis("dilation", axes, {1}), args.integer("groups", 1)};
}

/// Adds windows [N, C, taps..., places...] into an image [N, C, space...].
Tensor paste(const Conv& conv, const Tensor& windows, const Shape& space) {
  const int64_t axes = std::ssize(space);
  // Without dilation, only every stride'th tap can land on a pixel.
  const auto gap = [&](int64_t d) { return conv.dilations[d] == 1 ? conv.strides[d] : 1; };
  const Shape counts =
      mapped(sequence(0, axes), [&](int64_t d) { return ceil_div(windows.size(2 + d), gap(d)); });
  return compute(joined(part(windows.shape(), 0, 2), space), [&](const Index& i) {
    return reduce_over(Combiner::Sum, counts, [&](const Index& k) {
      Index taps, places;
      Expr lands = true;
      for (int64_t d = 0; d < axes; ++d) {
        const Expr pixel = i[2 + d] + conv.padding[d];
        taps.push_back(pixel % gap(d) + k[d] * gap(d));
        const Expr origin = pixel - taps[d] * conv.dilations[d];
        lands = lands && eq(origin % conv.strides[d], 0);
        places.push_back(origin / conv.strides[d]);
      }
      const Index at = joined(joined(part(i, 0, 2), taps), places);
      return guard(lands, widen(read_or(windows, at, 0)), 0);
    });
  });
}

/// A transposed convolution in two steps: one product gives each input pixel's contribution at each
/// tap, and `paste` sums those into the result.
Tensor by_taps(Builder& b, const Conv& conv, const Tensor& x, const Tensor& weight,
               const Shape& space) {
  const int64_t axes = x.rank() - 2;
  const Shape taps = part(weight.shape(), 2), places = part(x.shape(), 2);
  const Expr channels = weight.size(0) / conv.groups, &each = weight.size(1),
             area = element_count(taps);
  // The filters of one tap are adjacent, so that `paste` reads them contiguously.
  const Tensor filters =
      reshape(permute(reshape(weight, {conv.groups, channels, each, area}), {0, 3, 2, 1}),
              joined({conv.groups * area * each, channels}, Shape(axes, 1)));
  const Tensor windows =
      b.emit(Conv{Ints(axes, 1), Ints(axes), Ints(axes, 1), conv.groups}, {x, filters});
  const Tensor by_filter =
      transpose(reshape(windows, joined({x.size(0), conv.groups, area, each}, places)), 2, 3);
  return paste(conv,
               reshape(by_filter, joined(joined({x.size(0), conv.groups * each}, taps), places)),
               space);
}

/// A transposed convolution by polyphase decomposition. An output pixel's *phase* is its position
/// modulo the stride. The pixels of one phase are a plain convolution with every stride'th tap.
/// Phases with the same number of taps share one convolution.
class PhasedConvolution {
 public:
  PhasedConvolution(Builder& b, const Conv& conv, const Tensor& x, const Tensor& weight,
                    Shape space)
      : b_(b), conv_(conv), x_(x), weight_(weight), space_(std::move(space)) {}

  /// Consecutive phases along one axis that each have `taps` taps. In `result`, `chosen` holds one
  /// such range for each axis that has been handled so far.
  struct Phases {
    int64_t first, count, taps;
  };
  Tensor result(const std::vector<Phases>& chosen = {}) const {
    const size_t d = chosen.size();
    if (d == space_.size()) return convolve(chosen);
    const int64_t size = constant(weight_.size(2 + d)), stride = conv_.strides[d],
                  longer = size % stride;
    const Tensor rest = result(joined(chosen, {{longer, stride - longer, size / stride}}));
    if (longer == 0) return rest;
    const Tensor first = result(joined(chosen, {{0, longer, size / stride + 1}}));
    return compute(rest.shape(), [&](const Index& i) {
      return guard((i[2 + d] + conv_.padding[d]) % stride < longer, first(i), rest(i));
    });
  }

 private:
  Tensor convolve(const std::vector<Phases>& phases) const {
    const Expr channels = weight_.size(0) / conv_.groups, &each = weight_.size(1);
    const Shape shape = joined({x_.size(0), conv_.groups * each}, space_);
    const Shape window = mapped(phases, [](const Phases& p) { return Expr(p.taps); });
    if (element_count(window).is(0)) return full(shape, cast(widened(x_.dtype()), 0));
    const Ints axes = sequence(0, std::ssize(phases));
    const Shape filters = joined(
        joined({conv_.groups}, mapped(phases, [](const Phases& p) { return Expr(p.count); })),
        {each});
    const Tensor weights =
        compute(joined({element_count(filters), channels}, window), [&](const Index& i) {
          const Index f = unflatten(i[0], filters);
          return weight_(joined({f[0] * channels + i[1], f.back()}, mapped(axes, [&](int64_t d) {
                                  return phases[d].first + f[1 + d] +
                                         (phases[d].taps - 1 - i[2 + d]) * conv_.strides[d];
                                })));
        });
    const Ints skipped = mapped(axes, [&](int64_t d) { return cropped(d, phases[d].taps); });
    const Ints padding = mapped(axes, [&](int64_t d) { return phases[d].taps - 1 - skipped[d]; });
    const Ints ones(axes.size(), 1);
    const Tensor y = b_.emit(Conv{ones, padding, ones, conv_.groups}, {x_, weights});
    return compute(shape, [&](const Index& i) {
      Index filter{i[1] / each}, place;
      for (const int64_t d : axes) {
        const Expr pixel = i[2 + d] + conv_.padding[d];
        filter.push_back(clamp(pixel % conv_.strides[d] - phases[d].first, 0, phases[d].count - 1));
        place.push_back(pixel / conv_.strides[d] - skipped[d]);
      }
      return read_or(y, joined({i[0], flatten(joined(filter, {i[1] % each}), filters)}, place), 0);
    });
  }

  /// How many positions at each end of the full convolution no output pixel needs.
  int64_t cropped(int64_t d, int64_t taps) const {
    const Expr full = x_.size(2 + d) + taps - 1,
               needed = (space_[d] - 1 + conv_.padding[d]) / conv_.strides[d] + 1;
    int64_t count = std::min(conv_.padding[d] / conv_.strides[d], taps - 1);
    while (count > 0 && !proved(needed <= full - count && 2 * count < full)) --count;
    return count;
  }

  Builder& b_;
  const Conv& conv_;
  const Tensor &x_, &weight_;
  Shape space_;
};

Tensor transposed_convolution(Builder& b, Args& args, const Tensor& x, const Tensor& weight) {
  const int64_t axes = x.rank() - 2;
  const Conv conv = geometry(args, axes);
  const Ints extra = args.per_axis("output_padding", axes, {0});
  const Shape space = mapped(sequence(0, axes), [&](int64_t d) {
    return (x.size(2 + d) - 1) * conv.strides[d] - 2 * conv.padding[d] +
           (weight.size(2 + d) - 1) * conv.dilations[d] + extra[d] + 1;
  });
  const bool has_phases = conv.dilations == Ints(axes, 1) && element_count(weight.shape()).as_int();
  const Tensor y = has_phases ? PhasedConvolution(b, conv, x, weight, space).result()
                              : by_taps(b, conv, x, weight, space);
  return args.has("bias") ? add_bias(b, y, along(args.tensor("bias"), 1, y.rank())) : y;
}

Tensor forward(Builder& b, Args& args, Tensor x, const Tensor& weight) {
  const bool named = args.overload() == "padding";
  Conv conv = geometry(args, x.rank() - 2, !named);
  if (named && args.text("padding", "valid") == "same") {
    Exprs odd(x.rank());  // If the total padding is odd, the extra pixel goes at the end.
    for (int64_t axis = 2; axis < x.rank(); ++axis) {
      const std::optional<int64_t> size = weight.size(axis).as_int();
      const Expr total = (weight.size(axis) - 1) * conv.dilations[axis - 2];
      if (size) conv.padding[axis - 2] = (*size - 1) * conv.dilations[axis - 2] / 2;
      odd[axis] = total - 2 * conv.padding[axis - 2];
    }
    const Exprs before = mapped(odd, [](const Expr& n) { return n / 2; });
    x = pad(x, before, mapped(odd, [](const Expr& n) { return n - n / 2; }), 0);
  }
  args.ignore("output_padding");
  return b.emit(conv,
                args.has("bias") ? Tensors{x, weight, args.tensor("bias")} : Tensors{x, weight});
}

Convert convolution(bool is_transposed) {
  return [=](Builder& b, Args& args) {
    const Tensor x = args.tensor("input"), weight = args.tensor("weight"),
                 batched = at_least(weight.rank(), x);
    const Tensor y = args.flag("transposed", is_transposed)
                         ? transposed_convolution(b, args, batched, weight)
                         : forward(b, args, batched, weight);
    return cast(x.dtype(), squeeze(y, sequence(0, y.rank() - x.rank())));
  };
}

Results image_to_columns(Builder& b, Args& args) {
  const Tensor given = args.tensor("self"), x = at_least(4, given);
  const Conv conv = geometry(args, 2);
  const Ints window = args.per_axis("kernel_size", 2);
  const Shape places = part(conv.result_shape(x.shape(), {0, 0, window[0], window[1]}), 2);
  b.assume(places[0] > 0 && places[1] > 0, "the window is larger than the image");
  const Tensor windows = compute(
      {x.size(0), x.size(1), window[0], window[1], places[0], places[1]}, [&](const Index& i) {
        const Index at = conv.padded_position(part(i, 4), part(i, 2));
        return read_or(x, {i[0], i[1], at[0] - conv.padding[0], at[1] - conv.padding[1]}, 0);
      });
  return reshape(windows, joined(part(given.shape(), 0, given.rank() - 3),
                                 {x.size(1) * window[0] * window[1], places[0] * places[1]}));
}

Results columns_to_image(Builder& b, Args& args) {
  const Tensor given = args.tensor("self"), x = at_least(3, given);
  const Conv conv = geometry(args, 2);
  const Ints window = args.per_axis("kernel_size", 2);
  const Shape space = args.numbers("output_size"),
              places =
                  part(conv.result_shape(joined({0, 0}, space), {0, 0, window[0], window[1]}), 2);
  const Expr channels = x.size(1) / (window[0] * window[1]);
  const Tensor windows = view_as(b, x, joined({x.size(0), channels, window[0], window[1]}, places));
  const Tensor image = paste(conv, windows, space);
  return cast(x.dtype(), squeeze(image, sequence(0, 3 - given.rank())));
}

}  // namespace

Converters convolutions() {
  return {
      {"convolution conv1d conv2d conv3d", convolution(false)},
      {"conv_transpose1d conv_transpose2d conv_transpose3d", convolution(true)},
      {"im2col", image_to_columns},
      {"col2im", columns_to_image},
  };
}

}  // namespace flambeau::aten
