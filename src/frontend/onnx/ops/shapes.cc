// Operators that read a shape, or move elements to places that follow from sizes alone.
#include "frontend/onnx/ops/families.h"

namespace flambeau::onnx {
namespace {

Tensor size_tensor(Operation& op, const Expr& size) {
  op.b.note_size(size);
  return full({}, cast(DType::I64, size));
}

Outputs shape_of(Operation& op) {
  const Tensor x = op.tensor(0);
  const auto bound = [&](const char* name, int64_t usual) {
    const int64_t given = op.integer(name, usual);
    return std::clamp<int64_t>(given < 0 ? given + x.rank() : given, 0, x.rank());
  };
  const Tensors sizes =
      mapped(sequence(bound("start", 0), bound("end", x.rank())),
             [&](int64_t axis) { return unsqueeze(size_tensor(op, x.size(axis)), 0); });
  return sizes.empty() ? iota({0}) : concat(sizes, 0);
}

/// Whether the number is read from data as it is, so that it may be anything.
bool is_unbounded(const Expr& number) { return number.kind() == Kind::Var && number->range.lo < 0; }

// A size of 0 stands for the input's own, and -1 for whatever is left.
Outputs reshape_to(Operation& op) {
  const Tensor x = op.tensor(0);
  Exprs sizes = op.numbers("shape", 1);
  const bool copies = !op.flag("allowzero");
  for (int64_t axis = 0; copies && axis < std::ssize(sizes); ++axis) {
    Expr& size = sizes[axis];
    const Expr own = axis < x.rank() ? x.size(axis) : 0;
    if (op.has_examples() && follows_from_sizes(size) &&
        (guess(size) < 0 || (guess(size) == 0 && guess(own) != 0))) {
      size = op.fixed(size);
    }
    if (size.is(0) || is_unbounded(size)) {
      size = select(eq(size, 0), own, size);
    } else {
      op.b.assume(ne(size, 0) || eq(own, 0), "a computed size of 0 would stand for the size {}",
                  {own});
    }
  }
  require(std::ranges::count(sizes, Expr(-1)) <= 1, "only one size may be -1");
  const auto known = mapped(sizes, [](const Expr& size) {
    return size->range.lo == Interval::kMin || size.is(-1) ? select(eq(size, -1), 1, size) : size;
  });
  require_countable(known);
  const Expr left = element_count(x.shape()) / element_count(known);
  for (Expr& size : sizes) {
    if (size.is(-1)) {
      op.b.assume(element_count(known) > 0, "a size of -1 beside one of 0 is ambiguous");
    }
    const Exprs symbols = free_variables(size);
    if (!contains(sizes, Expr(-1)) && size->range.lo == Interval::kMin &&
        std::ranges::any_of(symbols, is_unbounded)) {
      size = max(select(eq(size, -1), left, size), 0);
    }
  }
  return aten::view_as(op.b, x, sizes);
}

Outputs flatten_at(Operation& op) {
  const Tensor x = op.tensor(0);
  const int64_t given = op.integer("axis", 1),
                axis = given == x.rank() ? given : checked_axis(given, x.rank());
  return reshape(x,
                 {element_count(part(x.shape(), 0, axis)), element_count(part(x.shape(), axis))});
}

Outputs squeeze_axes(Operation& op) {
  const Tensor x = op.tensor(0);
  Ints axes = op.axes("axes", 1, x.rank());
  if (axes.empty()) {
    // The rank is fixed, so a size that is dynamic is taken not to be 1 unless its example is.
    for (const int64_t axis : aten::every_axis(x)) {
      const Expr is_one = eq(x.size(axis), 1);
      if (follows_from_sizes(is_one) && op.fixed(is_one) != 0) {
        axes.push_back(axis);
      } else {
        op.b.assume(!is_one,
                    "a size that depends on data is 1, which would change the result's rank");
      }
    }
  }
  for (const int64_t axis : axes) {
    op.b.assume(eq(x.size(axis), 1), "expected to squeeze a size of 1", {x.size(axis)}, "{}");
  }
  return squeeze(x, axes);
}

Outputs unsqueeze_axes(Operation& op) {
  Tensor x = op.tensor(0);
  Ints axes = op.axes("axes", 1, x.rank() + std::ssize(op.numbers("axes", 1)));
  std::ranges::sort(axes);
  for (const int64_t axis : axes) x = unsqueeze(x, axis);
  return x;
}

Outputs transpose_by(Operation& op) {
  const Tensor x = op.tensor(0);
  const Ints order = op.integers("perm");
  return order.empty() ? op.aten("numpy_T", {{"self", x}})
                       : op.aten("permute", {{"self", x}, {"dims", order}});
}

Outputs expand_to(Operation& op) {
  const Tensor x = op.inlined(op.tensor(0));
  Exprs sizes = op.numbers(1);
  for (int64_t k = 1; k <= std::min(x.rank(), std::ssize(sizes)); ++k) {
    Expr& size = sizes.end()[-k];
    const Expr& own = x.size(x.rank() - k);
    if (is_unbounded(size) && !own.is(1)) size = select(eq(size, 1), own, size);
  }
  return aten::broadcast_to(op.b, x,
                            aten::broadcast_shape(op.b, {checked_shape(op.b, sizes), x.shape()}));
}

Outputs concatenate(Operation& op) {
  const Tensors parts = op.tensors();
  return op.aten("cat", {{"tensors", parts}, {"dim", op.integer("axis")}});
}

Outputs split(Operation& op) {
  const Tensor x = op.tensor(0);
  const int64_t axis = op.axis("axis", x.rank(), 0), count = op.output_count();
  require(op.integer("num_outputs", count) == count, "num_outputs is not the number of outputs");
  Exprs lengths = op.numbers("split", 1);
  if (lengths.empty()) {
    const Expr each = ceil_div(x.size(axis), count);
    lengths = joined(Exprs(count - 1, each), {x.size(axis) - (count - 1) * each});
  }
  require(std::ssize(lengths) == count, "expected ", count, " lengths, got ", lengths.size());
  return aten_results(op.b, "split_with_sizes",
                      {{"self", x}, {"split_sizes", checked_shape(op.b, lengths)}, {"dim", axis}},
                      count);
}

constexpr int64_t kFar = int64_t{1} << 48;

Tensor slice_axis(Operation& op, const Tensor& x, int64_t axis, const Expr& start, const Expr& end,
                  int64_t step) {
  require(step != 0, "a step is 0");
  if (step > 0) {
    return op.aten("slice", {{"self", x},
                             {"dim", axis},
                             {"start", start},
                             {"end", end},
                             {"step", std::min(step, kFar)}});
  }
  const Expr& size = x.size(axis);
  const auto place = [&](const Expr& given, int64_t least) {
    if (proved(given <= -kFar)) return Expr(least);
    return proved(given >= kFar) ? size - 1
                                 : min(max(aten::from_end(given, size), least), size - 1);
  };
  const int64_t stride = -std::max(step, -kFar);
  const Expr first = place(start, 0);
  return slice(x, axis, first, ceil_div(max(first - place(end, -1), 0), stride), -stride);
}

Outputs slice_axes(Operation& op) {
  Tensor x = op.tensor(0);
  const Exprs starts = op.numbers("starts", 1), ends = op.numbers("ends", 2);
  const Ints given = op.axes("axes", 3, x.rank()),
             axes = given.empty() ? sequence(0, std::ssize(starts)) : given;
  const Ints steps = op.has(4) ? op.integers(4) : Ints(starts.size(), 1);
  require(
      ends.size() == starts.size() && axes.size() == starts.size() && steps.size() == starts.size(),
      "expected as many ends, axes and steps as starts");
  for (size_t k = 0; k < axes.size(); ++k) {
    x = slice_axis(op, x, checked_axis(axes[k], x.rank()), starts[k], ends[k], steps[k]);
  }
  return x;
}

Outputs tile(Operation& op) {
  const Tensor x = op.tensor(0);
  const Shape counts = checked_shape(op.b, op.numbers(1));
  require(std::ssize(counts) == x.rank(), "expected a count for each axis");
  return op.aten("repeat", {{"self", x}, {"repeats", counts}});
}

Outputs pad_axes(Operation& op) {
  constexpr std::array kModes{"constant", "reflect", "replicate", "circular"};
  const Tensor x = op.tensor(0);
  const Exprs pads = op.numbers("pads", 1);
  const Ints axes = op.has(3) ? op.axes("axes", 3, x.rank()) : aten::every_axis(x);
  require(pads.size() == 2 * axes.size(), "expected ", 2 * axes.size(), " pads, got ", pads.size());
  Exprs amounts(2 * x.rank());  // ATen has them in pairs, from the last axis.
  for (size_t k = 0; k < pads.size(); ++k) {
    amounts[2 * (x.rank() - 1 - axes[k % axes.size()]) + k / axes.size()] = pads[k];
  }
  while (!amounts.empty() && amounts.back().is(0) && amounts.end()[-2].is(0)) {
    amounts.resize(amounts.size() - 2);
  }
  return op.aten("pad",
                 {{"self", x},
                  {"pad", amounts},
                  {"mode", kModes[op.choice("mode", {"constant", "reflect", "edge", "wrap"})]},
                  {"value", op.has(2) ? op.scalar(2) : op.real("value", 0)}});
}

Outputs crop_or_pad(Operation& op) {
  const Tensor x = op.tensor(0);
  const Shape sizes = checked_shape(op.b, op.numbers(1));
  const Ints axes = op.has("axes") ? op.axes("axes", std::nullopt, x.rank()) : aten::every_axis(x);
  require(axes.size() == sizes.size(), "expected a size for each axis");
  return compute(with(x.shape(), axes, sizes), [&](Index i) {
    for (size_t k = 0; k < axes.size(); ++k) {
      const Expr excess = x.size(axes[k]) - sizes[k];
      i[axes[k]] = i[axes[k]] + max(excess, 0) / 2 - max(-excess, 0) / 2;
    }
    return read_or(x, i, 0);
  });
}

/// ATen has a pixel's block within each channel, which is ONNX's mode CRD. In the mode DCR it has
/// the channels within each place of the block.
Convert shuffle_blocks(bool to_space) {
  return [=](Operation& op) {
    const Tensor x = op.tensor(0, 4, 4);
    const int64_t side = op.integer("blocksize");
    require(0 < side && side < 1 << 15, "the block size is ", side);
    const bool regroups = op.choice("mode", {"DCR", "CRD"}) == 0;
    const auto regrouped = [&](const Tensor& y, const Expr& groups) {
      return regroups ? op.aten("channel_shuffle", {{"self", y}, {"groups", groups}}) : y;
    };
    return to_space
               ? op.aten("pixel_shuffle",
                         {{"self", regrouped(x, side * side)}, {"upscale_factor", side}})
               : regrouped(op.aten("pixel_unshuffle", {{"self", x}, {"downscale_factor", side}}),
                           x.size(1));
  };
}

Outputs triangle(Operation& op) {
  return op.aten(op.flag("upper", true) ? "triu" : "tril",
                 {{"self", op.tensor(0, 2)}, {"diagonal", op.has(1) ? op.number(1) : 0}});
}

}  // namespace

Converters shapes() {
  return {
      {"Identity", [](Operation& op) { return op.input(0); }},
      {"Shape", shape_of},
      {"Size", [](Operation& op) { return size_tensor(op, element_count(op.tensor(0).shape())); }},
      {"Reshape", reshape_to},
      {"Flatten", flatten_at},
      {"Squeeze", squeeze_axes},
      {"Unsqueeze", unsqueeze_axes},
      {"Transpose", transpose_by},
      {"Expand", expand_to},
      {"Concat", concatenate},
      {"Split", split},
      {"Slice", slice_axes},
      {"Tile", tile},
      {"Pad", pad_axes},
      {"CenterCropPad", crop_or_pad},
      {"DepthToSpace", shuffle_blocks(true)},
      {"SpaceToDepth", shuffle_blocks(false)},
      {"Trilu", triangle},
  };
}

}  // namespace flambeau::onnx
