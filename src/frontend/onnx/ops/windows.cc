// Convolutions and pools.
#include "frontend/aten/support/scalars.h"
#include "frontend/aten/support/statistics.h"
#include "frontend/onnx/ops/families.h"
#include "graph/settings.h"

namespace flambeau::onnx {
namespace {

enum AutoPad : uint8_t { kExplicit, kValid, kSameUpper, kSameLower };

/// The attributes that place a window, with one entry for each spatial axis.
struct Geometry {
  Geometry(Operation& op, Shape sizes)
      : window(std::move(sizes)),
        strides(per_axis(op, "strides", 1, 1)),
        dilations(per_axis(op, "dilations", 1, 1)),
        auto_pad(op.text("auto_pad").empty()
                     ? int64_t{kExplicit}
                     : op.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"})) {
    const Ints pads = per_axis(op, "pads", 0, 2);
    before.assign(pads.begin(), pads.begin() + axes());
    after.assign(pads.begin() + axes(), pads.end());
    if (auto_pad == kValid) before = after = Exprs(axes());
  }

  int64_t axes() const { return std::ssize(window); }
  Expr span(int64_t d) const { return (window[d] - 1) * dilations[d] + 1; }

  /// The odd pixel goes at the end for SAME_UPPER, and otherwise at the beginning.
  void share_out(int64_t d, const Expr& total) {
    before[d] = auto_pad == kSameUpper ? total / 2 : total - total / 2;
    after[d] = total - before[d];
  }

  /// Applies SAME padding, if that is asked for.
  Geometry& over(const Tensor& x) {
    require(x.rank() == axes() + 2, "expected an input of rank ", axes() + 2, ", got ", x.rank());
    for (int64_t d = 0; auto_pad >= kSameUpper && d < axes(); ++d) {
      share_out(d, max(span(d) - 1 - (x.size(2 + d) - 1) % strides[d], 0));
    }
    return *this;
  }

  /// Takes away the fixed padding that both ends have, which is all that ATen's convolutions take.
  Ints take_symmetric() {
    return mapped(sequence(0, axes()), [&](int64_t d) {
      const int64_t common =
          std::max<int64_t>(std::min(before[d]->range.lo, after[d]->range.lo), 0);
      before[d] = before[d] - common;
      after[d] = after[d] - common;
      return common;
    });
  }

  Ints require_symmetric() {
    Ints padding = take_symmetric();
    if (before != after) refuse({"the same padding at both ends", "padding that differs"});
    return padding;
  }

  Shape window;
  Ints strides, dilations;
  int64_t auto_pad;
  Exprs before, after;

  Ints per_axis(Operation& op, const char* name, int64_t least, int64_t each) const {
    Ints given = op.integers(name, Ints(each * axes(), least));
    require(std::ssize(given) == each * axes(), "expected ", each * axes(), " values for '", name,
            "', got ", given.size());
    for (const int64_t value : given) {
      require(least <= value && value < 1 << 30, "'", name, "' has ", value);
    }
    return given;
  }
};

Geometry of_filter(Operation& op, const Tensor& weight) {
  require(weight.rank() >= 3, "expected a weight of rank 3 or more, got ", weight.rank());
  const Shape window = part(weight.shape(), 2);
  if (op.has("kernel_shape")) {
    aten::with_shape(op.b, iota(window), checked_shape(op.b, op.numbers("kernel_shape")));
  }
  return {op, window};
}

Geometry of_pool(Operation& op) {
  const Ints window = op.integers("kernel_shape");
  require(!window.empty() && std::ranges::min(window) > 0, "the window is empty");
  return {op, {window.begin(), window.end()}};
}

Outputs convolve_and_activate(Operation& op) {
  const std::vector<double> parameters = op.reals("activation_params");
  const aten::Unary activation =
      named_activation(op.b, op.text("activation", "affine"), [&](int which, double usual) {
        return which < std::ssize(parameters) ? parameters[which] : usual;
      });
  const Tensor y =
      op.b.emit(plus(op, convolve(op, op.tensor(0), op.tensor(1), op.optional(2)), op.optional(3)));
  return cast(y.dtype(), transform(widen(y), activation));
}

Outputs transposed_convolution(Operation& op) {
  const Tensor weight = op.tensor(1), x = op.tensor(0, weight.rank(), weight.rank());
  Geometry g = of_filter(op, weight);
  Ints extra = g.per_axis(op, "output_padding", 0, 1);
  const Ints wanted = op.integers("output_shape");
  require(wanted.empty() || std::ssize(wanted) >= g.axes(), "output_shape has too few sizes");
  for (int64_t d = 0; (g.auto_pad >= kSameUpper || !wanted.empty()) && d < g.axes(); ++d) {
    const Expr& size = x.size(2 + d);
    const Expr whole = (size - 1) * g.strides[d] + g.span(d) + extra[d];
    const int64_t excess =
        op.fixed(whole - (wanted.empty() ? size * g.strides[d]
                                         : checked_setting(wanted.end()[d - g.axes()])));
    g.share_out(d, std::max<int64_t>(excess, 0));
    if (!wanted.empty()) extra[d] += std::max<int64_t>(-excess, 0);
  }
  const int64_t groups = op.integer("group", 1);
  require(groups > 0, "expected at least one group");
  op.b.assume(eq(x.size(1), weight.size(0)) && eq(x.size(1) % groups, 0),
              "the weight does not fit the channels");
  Tensor y = op.aten("convolution", {{"input", x},
                                     {"weight", weight},
                                     {"bias", op.optional(2)},
                                     {"transposed", true},
                                     {"stride", g.strides},
                                     {"padding", g.take_symmetric()},
                                     {"dilation", g.dilations},
                                     {"output_padding", extra},
                                     {"groups", groups}});
  for (int64_t d = 0; d < g.axes(); ++d) {
    y = slice(y, 2 + d, g.before[d], y.size(2 + d) - g.before[d] - g.after[d]);
  }
  checked_shape(op.b, y.shape());
  return y;
}

Outputs deformable_convolution(Operation& op) {
  const Tensor x = op.tensor(0, 4, 4), weight = op.tensor(1, 4, 4), offsets = op.tensor(2);
  Geometry g = of_filter(op, weight);
  const Ints padding = g.require_symmetric();
  return op.aten("torchvision.deform_conv2d",
                 {{"input", x},
                  {"weight", weight},
                  {"offset", offsets},
                  {"bias", op.optional(3).value_or(full({weight.size(0)}, cast(x.dtype(), 0)))},
                  {"mask", op.optional(4).value_or(offsets)},
                  {"use_mask", op.has(4)},
                  {"groups", op.integer("group", 1)},
                  {"offset_groups", op.integer("offset_group", 1)},
                  {"stride_h", g.strides[0]},
                  {"stride_w", g.strides[1]},
                  {"pad_h", padding[0]},
                  {"pad_w", padding[1]},
                  {"dilation_h", g.dilations[0]},
                  {"dilation_w", g.dilations[1]}});
}

/// A depthwise convolution that goes on from the samples before it. It also gives the last samples.
Outputs causal_convolution(Operation& op) {
  const Tensor x = op.tensor(0, 3, 3), weight = op.tensor(1, 3, 3);
  const int64_t dilation = checked_setting(op.integer("dilation", 1));
  const Shape history = checked_shape(op.b, with(x.shape(), 2, (weight.size(2) - 1) * dilation));
  const Tensor past =
      aten::with_shape(op.b, op.optional(3).value_or(full(history, cast(x.dtype(), 0))), history);
  const Tensor all = op.b.emit(aten::join_along(op.b, {past, x}, 2));
  Tensor y = x;
  if (const std::optional<Tensor> bias = op.optional(2); !element_count(x.shape()).is(0)) {
    y = op.aten("conv1d", {{"input", widen(all)},
                           {"weight", widen(weight)},
                           {"bias", bias ? widen(*bias) : bias},
                           {"dilation", dilation},
                           {"groups", op.fixed(weight.size(0))}});
  }
  if (op.choice("activation", {"none", "silu", "swish"}) != 0) y = op.aten("silu", {{"self", y}});
  return Tensors{cast(x.dtype(), y), slice(all, 2, x.size(2), history[2])};
}

Outputs columns_to_image(Operation& op) {
  const Ints window = op.integers(2);
  if (window.size() != 2) refuse({"an image of 2 axes", cat(window.size())});
  require(std::ranges::min(window) > 0, "the window is empty");
  Geometry g(op, {window[0], window[1]});
  const Shape space = checked_shape(op.b, op.numbers(1));
  require(space.size() == 2, "expected the sizes of 2 axes");
  const Shape padded{space[0] + g.before[0] + g.after[0], space[1] + g.before[1] + g.after[1]};
  const Tensor image = op.aten("col2im", {{"self", op.tensor(0, 3, 3)},
                                          {"output_size", padded},
                                          {"kernel_size", window},
                                          {"stride", g.strides},
                                          {"dilation", g.dilations}});
  return slice(slice(image, 2, g.before[0], space[0]), 3, g.before[1], space[1]);
}

Tensors pool(Operation& op, const char* kind, const Tensor& x, const GivenArgs& more,
             int64_t count = 1) {
  const Geometry g = of_pool(op).over(x);
  if (g.axes() > 3) refuse({"a window of 1 to 3 axes", cat(g.axes())});
  const bool rounds_up = op.flag("ceil_mode") && g.auto_pad < kSameUpper;
  return aten_results(op.b, cat(kind, "_pool", g.axes(), "d"),
                      joined({{"self", x},
                              {"kernel_size", g.window},
                              {"stride", g.strides},
                              {"dilation", g.dilations},
                              {"padding", g.before},
                              {"padding_after", g.after},
                              {"ceil_mode", rounds_up}},
                             more),
                      count);
}

// ATen's indices are within one channel of one image, and ONNX's are within the whole tensor.
Outputs max_pool(Operation& op) {
  const Tensor x = op.tensor(0);
  const bool is_column_major = op.flag("storage_order");
  const Tensors made = pool(op, "max", x, {}, 2);
  const Shape space = part(x.shape(), 2), reversed(space.rbegin(), space.rend());
  if (!op.wants(1)) return made[0];
  const Tensor places = op.b.emit(made[1]);
  return Tensors{
      made[0], compute(places.shape(), [&](const Index& i) {
        const Index at = unflatten(max(aten::as_index(places(i)), 0), space);
        const Expr within =
            is_column_major ? flatten({at.rbegin(), at.rend()}, reversed) : flatten(at, space);
        return cast(DType::I64, (i[0] * x.size(1) + i[1]) * element_count(space) + within);
      })};
}

Outputs average_pool(Operation& op) {
  const bool counts_padding = op.flag("count_include_pad");
  // ONNX's reference then counts the taps that overhang the padding, and ONNX Runtime does not.
  if (counts_padding && op.flag("ceil_mode") &&
      std::ranges::max(op.integers("dilations", {1})) > 1) {
    refuse({"at most two of dilations, ceil_mode and count_include_pad",
            "all three, which ONNX leaves ambiguous"});
  }
  return pool(op, "avg", op.tensor(0), {{"count_include_pad", counts_padding}});
}

Outputs norm_pool(Operation& op) {
  const Tensor x = op.tensor(0);
  const auto p = static_cast<double>(op.integer("p", 2));
  const Tensor powers = transform(widen(x), [&](const Expr& e) { return aten::power(abs(e), p); });
  return transform(pool(op, "avg", powers, {{"divisor_override", 1}})[0],
                   [&](const Expr& e) { return cast(x.dtype(), aten::power(e, 1 / p)); });
}

Convert global_pool(
    const std::function<Tensor(Operation&, const Tensor&, const Ints&)>& reduction) {
  return [=](Operation& op) {
    const Tensor x = op.tensor(0, 2);
    return cast(x.dtype(), reduction(op, widen(x), sequence(2, x.rank())));
  };
}

Outputs max_unpool(Operation& op) {
  const Tensor x = op.tensor(0);
  const Geometry g = of_pool(op).over(x);
  Shape shape = x.shape();
  for (int64_t d = 0; d < g.axes(); ++d) {
    shape[2 + d] = (shape[2 + d] - 1) * g.strides[d] + g.window[d] - g.before[d] - g.after[d];
  }
  const Tensor zeros =
      full(checked_shape(op.b, op.has(2) ? op.numbers(2) : shape), cast(x.dtype(), 0));
  return op.aten("put", {{"self", zeros}, {"index", op.tensor(1)}, {"source", x}});
}

}  // namespace

Tensor convolve(Operation& op, const Tensor& x, const Tensor& weight,
                const std::optional<Tensor>& bias, const Expr& fill,
                const std::function<Tensor(const Tensor&)>& prepare) {
  Geometry g = of_filter(op, weight).over(x);
  const Ints padding = g.take_symmetric();
  const Tensor padded = pad(x, joined({0, 0}, g.before), joined({0, 0}, g.after), fill);
  return op.aten("convolution", {{"input", prepare(op.b.emit(padded))},
                                 {"weight", weight},
                                 {"bias", bias},
                                 {"stride", g.strides},
                                 {"padding", padding},
                                 {"dilation", g.dilations},
                                 {"groups", op.integer("group", 1)}});
}

Converters windows() {
  using O = Operation&;
  using T = const Tensor&;
  using A = const Ints&;
  return {
      {"Conv", [](O op) { return convolve(op, op.tensor(0), op.tensor(1), op.optional(2)); }},
      {"ms.FusedConv", convolve_and_activate},
      {"ConvTranspose", transposed_convolution},
      {"DeformConv", deformable_convolution},
      {"CausalConvWithState", causal_convolution},
      {"Col2Im", columns_to_image},
      {"MaxPool", max_pool},
      {"AveragePool", average_pool},
      {"LpPool", norm_pool},
      {"GlobalAveragePool", global_pool([](O, T x, A axes) { return mean(x, axes); })},
      {"GlobalMaxPool", global_pool([](O, T x, A axes) { return reduce(Combiner::Max, x, axes); })},
      {"GlobalLpPool", global_pool([](O op, T x, A axes) {
         return aten::vector_norm(x, axes, static_cast<double>(op.integer("p", 2)));
       })},
      {"MaxUnpool", max_unpool},
  };
}

}  // namespace flambeau::onnx
