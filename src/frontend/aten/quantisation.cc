// The operators of programs that PyTorch or torchao has quantised. Each rounds where PyTorch does,
// since a last bit can move an element to the next integer. passes/quantise/find_dequantise.cc
// later finds the weights that are stored as integers.
#include <cfloat>

#include "frontend/aten/families.h"
#include "frontend/aten/support/promotion.h"

namespace flambeau::aten {
namespace {

/// An integer q stands for (q - zero) * scale. Both tensors broadcast over the operand.
struct Grid {
  Tensor scale, zero;
};
using ReadGrid = Grid (*)(Builder&, Args&, const Tensor& x);

/// The least and the greatest integer.
struct Levels {
  double least, most;

  Levels(Args& args, DType dtype)
      : least(args.real("quant_min", lowest_value(dtype))),
        most(args.real("quant_max", highest_value(dtype))) {}
  Expr clamped(const Expr& q) const { return clamp(q, as(q, least), as(q, most)); }
};

Tensor zeros_or(Args& args, const std::string& name, const Tensor& scale) {
  return args.has(name) ? args.tensor(name) : full(scale.shape(), cast(DType::I32, 0));
}

/// The scale is a float64, as a Python number is.
Grid per_tensor(Builder& b, Args& args, const Tensor& /*x*/) {
  const auto number = [&](const char* name) { return view_as(b, args.operand(name).tensor, {}); };
  return {cast(DType::F64, number("scale")), number("zero_point")};
}

Grid per_channel(Builder& b, Args& args, const Tensor& x) {
  const int64_t axis = args.axis("axis", x.rank());
  const Tensor scale = args.tensor(args.either({"scale", "scales"}));
  const auto placed = [&](const Tensor& t) { return along(view_as(b, t, {-1}), axis, x.rank()); };
  return {placed(scale), placed(zeros_or(args, args.either({"zero_point", "zero_points"}), scale))};
}

Grid per_token(Builder& /*b*/, Args& args, const Tensor& /*x*/) {
  return {args.tensor("scales"), args.tensor("zero_points")};
}

/// How many blocks there are along each axis.
Shape block_counts(const Tensor& x, const Shape& block) {
  require(std::ssize(block) == x.rank(), "expected a block size for each axis");
  return mapped(every_axis(x), [&](int64_t axis) {
    return block[axis] == x.size(axis) ? 1 : x.size(axis) / block[axis];
  });
}

Grid in_blocks(Builder& b, const Grid& given, const Tensor& x, const Shape& block) {
  const Shape counts = block_counts(x, block);
  const auto spread = [&](const Tensor& t) {
    const Tensor each = view_as(b, t, counts);
    return compute(x.shape(), [&](const Index& i) {
      return each(mapped(every_axis(x), [&](int64_t axis) {
        return counts[axis].is(1) ? 0 : i[axis] / block[axis];
      }));
    });
  };
  return {spread(given.scale), spread(given.zero)};
}

Grid per_group(Builder& b, Args& args, const Tensor& x) {
  const Tensor scale = args.tensor("scales");
  return in_blocks(b, {scale, zeros_or(args, "zero_points", scale)}, x,
                   {1, min(args.number("group_size"), x.size(-1))});
}

Grid per_block(Builder& b, Args& args, const Tensor& x) {
  const Tensor scale = args.tensor("scale");
  return in_blocks(b, {scale, zeros_or(args, "zero_point", scale)}, x, args.numbers("block_size"));
}

/// One binary operation, with PyTorch's type promotion and rounding.
template <class Function>
Tensor step(Builder& b, const Tensor& x, Function function, const Tensor& y) {
  return elementwise(b, {x, y}, Common, [&](const Exprs& e) { return function(e[0], e[1]); });
}

Tensor nearest(const Tensor& x) {
  return transform(x, [](const Expr& e) { return cast(e.type(), round(widen(e))); });
}

enum class Rounds : uint8_t { BeforeZero, AfterZero };

/// Quantises `x`, but leaves the integers as floats, and does not clamp them.
Tensor on_grid(Builder& b, const Tensor& x, const Grid& grid, Rounds when) {
  Tensor inverse = elementwise(b, {grid.scale}, Floating, [](const Exprs& e) { return 1 / e[0]; });
  if (inverse.rank() == 0) inverse = cast(x.dtype(), inverse);
  const Tensor scaled = step(b, x, std::multiplies(), inverse);
  return when == Rounds::BeforeZero ? step(b, nearest(scaled), std::plus(), grid.zero)
                                    : nearest(step(b, scaled, std::plus(), grid.zero));
}

Convert quantise(ReadGrid read, Rounds when, bool widens) {
  return [=](Builder& b, Args& args) {
    const Tensor x = widens ? widen(args.tensor("input")) : args.tensor("input");
    const DType dtype = args.dtype(args.either({"output_dtype", "dtype"})).value_or(DType::I8);
    const Tensor q = on_grid(b, x, read(b, args, x), when);
    const auto limit = [&](const char* name, double usual) {
      return cast(widened(q.dtype()),
                  args.has(name) ? view_as(b, args.operand(name).tensor, {}) : full({}, usual));
    };
    return zip(b,
               {widen(q), limit("quant_min", lowest_value(dtype)),
                limit("quant_max", highest_value(dtype))},
               [&](const Exprs& e) { return cast(dtype, clamp(e[0], e[1], e[2])); });
  };
}

/// Some operators subtract the zero point in the integer dtype, which may wrap.
Convert dequantise(ReadGrid read, bool subtracts_floats) {
  return [=](Builder& b, Args& args) {
    args.ignore("quant_min", "quant_max", "dtype", "input_dtype");
    const DType dtype = args.dtype(args.either({"output_dtype", "out_dtype"})).value_or(DType::F32);
    const Tensor q = args.tensor("input");
    const auto [scale, zero] = read(b, args, q);
    const Tensor centred = subtracts_floats
                               ? step(b, cast(dtype, q), std::minus(), cast(dtype, zero))
                               : step(b, q, std::minus(), zero);
    const Tensor factor = scale.rank() == 0 ? cast(widened(dtype), scale) : scale;
    return cast(dtype,
                step(b, scale.rank() == 0 ? widen(centred) : centred, std::multiplies(), factor));
  };
}

/// Returns the floats, and a mask of those that were not clamped. Where possible it casts through a
/// byte dtype, so that a weight can be stored as bytes.
Convert fake_quantise(ReadGrid read, bool is_learned = false) {
  return [=](Builder& b, Args& args) {
    args.ignore("grad_factor");
    const Tensor x = args.tensor(args.either({"input", "self"}));
    const Levels levels(args, DType::I32);
    auto [scale, zero] = read(b, args, x);
    if (is_learned) zero = transform(zero, [&](const Expr& e) { return levels.clamped(round(e)); });
    if (is_learned || read == per_tensor) zero = cast(DType::I32, zero);
    const Grid grid{cast(DType::F32, scale), zero};
    const Tensor q =
        on_grid(b, widen(x), grid, is_float(zero.dtype()) ? Rounds::AfterZero : Rounds::BeforeZero);
    const DType byte = levels.least < 0 ? DType::I8 : DType::U8;
    const bool fits = static_cast<double>(lowest_integer(byte)) <= levels.least &&
                      levels.most <= static_cast<double>(highest_integer(byte));
    const Value integers = b.emit(transform(q, [&](const Expr& e) {
      const Expr inside = select(e >= levels.least, min(e, levels.most), levels.least);
      return fits ? cast(byte, inside) : inside;
    }));
    const Tensor centred = step(b, cast(q.dtype(), integers), std::minus(), zero);
    const Tensor mask =
        transform(q, [&](const Expr& e) { return e >= levels.least && e <= levels.most; });
    return part(Tensors{cast(x.dtype(), step(b, centred, std::multiplies(), grid.scale)), mask}, 0,
                args.result_count());
  };
}

/// Chooses a block's scale and zero point from its minimum and maximum, extended to include zero.
using ChooseGrid = std::function<Exprs(const Expr& low, const Expr& high)>;

Tensors choose_grids(Builder& b, const Tensor& x, const Shape& block, const Shape& shape,
                     const ChooseGrid& choose) {
  b.assume(element_count(block) > 0, "there is no range of no elements");
  const auto extreme = [&](Combiner combiner) {
    const Value found = b.emit(compute(block_counts(x, block), [&](const Index& i) {
      return reduce_over(combiner, block, [&](const Index& k) {
        return widen(x(mapped(every_axis(x), [&](int64_t a) { return i[a] * block[a] + k[a]; })));
      });
    }));
    return reshape(found, shape);
  };
  const Tensor low = extreme(Combiner::Min), high = extreme(Combiner::Max);
  return mapped(Ints{0, 1}, [&](int64_t which) {
    return compute(shape,
                   [&](const Index& i) { return choose(min(low(i), 0), max(high(i), 0))[which]; });
  });
}

/// Rounds `e` to the dtype of `x`, as each PyTorch operation on `x` would.
Expr like(const Tensor& x, const Expr& e) { return widen(cast(x.dtype(), e)); }

Convert choose_per_tensor(bool is_symmetric) {
  return [=](Builder& b, Args& args) {
    const Tensor x = args.tensor("input");
    const DType dtype = args.dtype().value_or(DType::I8);
    const Levels levels(args, dtype);
    const double steps = levels.most - levels.least, eps = args.real("eps");
    return choose_grids(b, x, x.shape(), {1}, [&](const Expr& low, const Expr& high) {
      const Expr wanted =
          is_symmetric ? max(-low, high) / (steps / 2) : like(x, high - low) / steps;
      const Expr scale = max(like(x, wanted), eps);
      const Expr zero = is_symmetric ? Expr(dtype == DType::U8 ? kZeroPoint : 0)
                                     : levels.clamped(levels.least - round(low / scale));
      return Exprs{cast(DType::F64, scale), cast(DType::I64, zero)};
    });
  };
}

Results choose_per_token(Builder& b, Args& args) {
  args.ignore("dtype");  // PyTorch takes only int8.
  const Tensor x = args.tensor("input");
  const int64_t last = x.rank() - 1;
  const Shape token = with(Shape(x.rank(), 1), last, x.size(last));
  return choose_grids(
      b, x, token, with(x.shape(), last, 1), [&](const Expr& low, const Expr& high) {
        const Expr scale = max(like(x, like(x, high - low) / 255), FLT_EPSILON);
        const Expr below = like(x, low / scale), above = like(x, high / scale);
        const Expr zero =
            select(like(x, below - 128) + like(x, above + 127) > 0, -128 - below, 127 - above);
        return Exprs{cast(DType::F64, scale),
                     cast(DType::I64, round(clamp(like(x, zero), -128, 127)))};
      });
}

Results choose_per_block(Builder& b, Args& args) {
  const Tensor x = args.tensor("input");
  const Shape block = args.numbers("block_size"), counts = block_counts(x, block);
  const Levels levels(args, args.dtype("target_dtype").value_or(DType::I8));
  const std::string mapping = args.text("mapping_type");
  const double eps = args.real("eps", x.dtype() == DType::F16 ? 0x1p-14 : FLT_MIN);
  const bool is_asymmetric = mapping == "ASYMMETRIC", keeps_axes = args.flag("keepdim");
  const DType scale_type = args.dtype("scale_dtype").value_or(x.dtype());
  const DType zero_type =
      args.dtype("zero_point_dtype").value_or(is_asymmetric ? DType::I32 : x.dtype());
  Ints axes = every_axis(x);
  std::erase_if(axes, [&](int64_t a) { return !keeps_axes && counts[a].is(1) && !block[a].is(1); });
  return choose_grids(b, x, block, picked(counts, axes), [&](const Expr& low, const Expr& high) {
    const double steps = levels.most - levels.least;
    const Expr wanted = is_asymmetric            ? like(x, high - low) / steps
                        : mapping == "SYMMETRIC" ? max(-low, high) / (steps / 2)
                                                 : max(low / levels.least, high / levels.most);
    const Expr scale = like(x, max(wanted, eps));
    const Expr zero = is_asymmetric
                          ? levels.clamped(like(x, levels.least - round(like(x, low / scale))))
                          : Expr(std::trunc((levels.most + levels.least + 1) / 2));
    return Exprs{cast(scale_type, scale), cast(zero_type, zero)};
  });
}

/// The scale and the zero point for a range, as FBGEMM chooses them.
Exprs grid_for_range(const Levels& levels, bool is_symmetric, Expr low, Expr high) {
  constexpr float kLeastScale = 6.1e-5F;
  const double steps = levels.most - levels.least, half = std::floor(steps / 2);
  const Expr is_centred = is_symmetric && low < 0 && high > 0;
  const Expr step = max(low / -(half + 1), high / half);
  low = select(is_centred, step * -(half + 1), min(low, 0));
  high = select(is_centred, step * half, max(high, 0));
  const Expr wanted = cast(DType::F32, (cast(DType::F64, high) - cast(DType::F64, low)) / steps);
  const Expr scale = select(1 / wanted < INFINITY, wanted, 0.1);
  const Expr zero = select(is_centred, (levels.least + levels.most) / 2,
                           levels.least - cast(DType::F64, low / scale));
  return {max(scale, kLeastScale), cast(DType::I32, round(levels.clamped(zero)))};
}

/// The default fake quantiser of quantisation-aware training. Its buffers say whether it observes,
/// and whether it quantises.
Results observe_and_fake_quantise(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const bool by_channel = args.flag("per_row_fake_quant");
  const int64_t axis = by_channel ? args.axis("ch_axis", x.rank()) : 0;
  args.ignore("ch_axis");
  const Expr count = by_channel ? x.size(axis) : 1;
  const Tensor rows = view_as(b, by_channel ? move_axis(widen(x), axis, 0) : widen(x), {count, -1});
  const auto is_on = [&](const char* name) {
    return ne(view_as(b, args.tensor(name), {}).element(), 0);
  };
  const auto update = [&](const char* name, const char* flag, const Unary& next) -> Tensor {
    const Tensor given = args.tensor(name), old = view_as(b, given, {count});
    const Value updated = b.emit(transform(
        old, [&](const Expr& e) { return select(is_on(flag), cast(e.type(), next(e)), e); }));
    args.write(name, reshape(updated, given.shape()));
    return updated;
  };
  const auto average = [&](const char* name, Combiner combiner) {
    const Expr seen = squeeze(b.emit(reduce(combiner, rows, {1})), {1}).element();
    return update(name, "observer_on",
                  [&](const Expr& old) {
                    return select(eq(abs(old), INFINITY), seen,
                                  old + (seen - old) * args.real("averaging_const"));
                  })
        .element();
  };
  const Exprs grid =
      grid_for_range(Levels(args, DType::I32), args.flag("symmetric_quant"),
                     average("running_min", Combiner::Min), average("running_max", Combiner::Max));
  const Tensor scale = update("scale", "fake_quant_on", [&](const Expr&) { return grid[0]; });
  const Tensor zero = update("zero_point", "fake_quant_on", [&](const Expr&) { return grid[1]; });
  NamedArgs operands{{"self", {at_least(1, x)}},
                     {"scale", {scale}},
                     {"zero_point", {zero}},
                     {"axis", {Expr(axis)}}};
  for (const char* name : {"quant_min", "quant_max"}) operands[name] = {args.number(name)};
  const Tensor rounded =
      reshape(convert_as("fake_quantize_per_channel_affine", b, operands).tensor(), x.shape());
  return Tensor(x.shape(), select(is_on("fake_quant_on"), rounded.element(), x.element()));
}

}  // namespace

Converters quantisation() {
  using enum Rounds;
  return {
      {"quantized_decomposed.quantize_per_tensor", quantise(per_tensor, BeforeZero, true)},
      {"quantized_decomposed.quantize_per_channel", quantise(per_channel, BeforeZero, true)},
      {"quantized_decomposed.quantize_per_token", quantise(per_token, AfterZero, false)},
      {"quantized_decomposed.quantize_per_channel_group", quantise(per_group, AfterZero, false)},
      {"torchao.quantize_affine", quantise(per_block, BeforeZero, false)},
      {"quantized_decomposed.dequantize_per_tensor", dequantise(per_tensor, true)},
      {"quantized_decomposed.dequantize_per_channel", dequantise(per_channel, false)},
      {"quantized_decomposed.dequantize_per_token", dequantise(per_token, false)},
      {"quantized_decomposed.dequantize_per_channel_group", dequantise(per_group, false)},
      {"torchao.dequantize_affine", dequantise(per_block, true)},
      {"quantized_decomposed.choose_qparams", choose_per_tensor(false)},
      {"quantized_decomposed.choose_qparams_symmetric", choose_per_tensor(true)},
      // The symmetric form is unsupported: its export records dtypes that it does not return.
      {"quantized_decomposed.choose_qparams_per_token_asymmetric", choose_per_token},
      {"torchao.choose_qparams_affine", choose_per_block},
      {"fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine_cachemask",
       fake_quantise(per_tensor)},
      {"fake_quantize_per_channel_affine fake_quantize_per_channel_affine_cachemask "
       "quantized_decomposed.fake_quant_per_channel",
       fake_quantise(per_channel)},
      {"fused_moving_avg_obs_fake_quant", observe_and_fake_quantise},
      {"_fake_quantize_learnable_per_tensor_affine", fake_quantise(per_tensor, true)},
      {"_fake_quantize_learnable_per_channel_affine", fake_quantise(per_channel, true)},
  };
}

}  // namespace flambeau::aten
