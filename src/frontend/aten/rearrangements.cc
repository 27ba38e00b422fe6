// Operators that copy elements to places that follow from sizes alone.
#include "frontend/aten/families.h"
#include "frontend/aten/support/indexing.h"
#include "frontend/aten/support/promotion.h"

namespace flambeau::aten {
namespace {

Results copy_as(Builder& /*b*/, Args& args) {
  const Tensor x = args.operand(args.either({"a", "self"})).tensor;
  return converted(args.dtype().value_or(x.dtype()), x);
}

Results copy_into(Builder& b, Args& args) {
  const Tensor x = args.tensor("self"), source = args.operand("src").tensor;
  return broadcast_to(
      b, converted(x.dtype(), squeeze(source, sequence(0, source.rank() - x.rank()))), x.shape());
}

Tensor concatenate(Builder& b, const Tensors& given, int64_t axis) {
  Tensors parts = promoted(given);
  const Tensor first = parts.at(0);
  // An empty vector may be joined to anything.
  std::erase_if(parts, [](const Tensor& x) { return x.rank() == 1 && x.size(0).is(0); });
  return parts.empty() ? first : join_along(b, parts, wrap_axis(axis, parts[0].rank()));
}

Results stack_tensors(Builder& b, Args& args) {
  const Tensors parts = promoted(args.tensors("tensors"));
  return stack(b, parts, args.axis("dim", parts.at(0).rank() + 1, 0));
}

Convert stack_at_rank(int64_t rank, int64_t axis) {
  return [=](Builder& b, Args& args) {
    const Tensors parts =
        mapped(args.tensors("tensors"), [&](const Tensor& x) { return with_axes(rank, x); });
    return concatenate(b, parts, std::min(axis, parts.at(0).rank() - 1));
  };
}

Results column_stack(Builder& b, Args& args) {
  return concatenate(
      b,
      mapped(args.tensors("tensors"),
             [](const Tensor& x) { return x.rank() < 2 ? unsqueeze(flattened(x), 1) : x; }),
      1);
}

Results block_diagonal(Builder& b, Args& args) {
  const Tensors blocks =
      mapped(promoted(args.tensors("tensors")), [](const Tensor& x) { return at_least(2, x); });
  Expr width = 0, left = 0;
  for (const Tensor& x : blocks) width = width + x.size(1);
  Tensors rows;
  for (const Tensor& x : blocks) {
    rows.push_back(pad(x, {0, left}, {0, width - left - x.size(1)}, 0));
    left = left + x.size(1);
  }
  return join_along(b, rows, 0);
}

Results chunk_and_join(Builder& b, Args& args) {
  const Tensors tensors = args.tensors("tensors");
  const int64_t axis = args.axis("dim", tensors.at(0).rank()), chunks = args.integer("num_chunks");
  const auto in_chunks = [&](const Tensor& x) {
    const Expr each = ceil_div(x.size(axis), chunks);
    const Exprs none(x.rank());
    const Tensor padded = pad(x, none, with(none, axis, each * chunks - x.size(axis)), 0);
    const Expr length = each * element_count(part(x.shape(), axis + 1));
    return reshape(padded, joined(part(x.shape(), 0, axis), {chunks, length}));
  };
  return join_along(b, mapped(tensors, in_chunks), axis + 1);
}

Results repeat(Builder& /*b*/, Args& args) {
  Exprs counts = args.numbers(args.either({"dims", "repeats"}));
  const Tensor x = at_least(std::ssize(counts), args.tensor("self"));
  counts.insert(counts.begin(), x.rank() - std::ssize(counts), 1);
  const Ints axes = every_axis(x);
  return compute(mapped(axes, [&](int64_t axis) { return x.size(axis) * counts[axis]; }),
                 [&](const Index& i) {
                   return x(mapped(axes, [&](int64_t axis) { return i[axis] % x.size(axis); }));
                 });
}

Results roll(Builder& /*b*/, Args& args) {
  const Tensor given = args.tensor("self");
  const bool whole = args.integers("dims").empty();
  Tensor x = whole || given.rank() == 0 ? flattened(given) : given;
  const Ints axes = whole ? Ints{0} : args.ordered_axes("dims", x.rank());
  const Exprs shifts = args.numbers("shifts");
  for (size_t k = 0; k < axes.size(); ++k) {
    const int64_t axis = axes[k];
    const Expr size = x.size(axis), shift = shifts.at(k) % max(size, 1);
    // Along the last axis, two slices vectorise, whereas an index modulo the size would be a
    // gather.
    x = axis == x.rank() - 1
            ? concat({slice(x, axis, size - shift, shift), slice(x, axis, 0, size - shift)}, axis)
            : compute(x.shape(),
                      [&](const Index& i) { return x(with(i, axis, (i[axis] - shift) % size)); });
  }
  return reshape(x, given.shape());
}

Results rotate(Builder& /*b*/, Args& args) {
  const Tensor x = args.tensor("self");
  const Ints axes = args.has("dims") ? args.ordered_axes("dims", x.rank()) : Ints{0, 1};
  const int64_t turns = args.integer("k", 1) & 3;
  if (turns % 2 == 0) return turns == 0 ? x : flip(x, axes);
  return transpose(flip(x, {axes.at(turns == 1 ? 1 : 0)}), axes[0], axes[1]);
}

Tensor padded(Builder& b, const Tensor& x, const Exprs& amounts, const std::string& mode,
              const Expr& fill) {
  require(amounts.size() % 2 == 0 && std::ssize(amounts) <= 2 * x.rank(),
          "the padding does not fit the tensor");
  Exprs before(x.rank()), after(x.rank());
  for (size_t k = 0; k < amounts.size(); ++k) {
    (k % 2 == 0 ? before : after)[x.rank() - 1 - k / 2] = amounts[k];
  }
  const Tensor filled = pad(x, before, after, fill);
  for (const Expr& size : filled.shape()) {
    b.assume(size >= 0, "the padding leaves a size of {}", {size});
  }
  if (mode == "constant") return filled;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Expr widest = max(before[axis], after[axis]), &size = x.size(axis);
    const Expr fits = mode == "reflect"    ? widest < size
                      : mode == "circular" ? widest <= size
                                           : size > 0;
    b.assume(widest <= 0 || fits, cat("cannot ", mode, "-pad a size of {} by {}"), {size, widest});
  }
  const Tensor folded = compute(filled.shape(), [&](Index i) {
    for (int64_t axis = 0; axis < x.rank(); ++axis) {
      const Expr at = i[axis] - before[axis], last = x.size(axis) - 1;
      const Expr cropped = max(-before[axis], 0),
                 kept = x.size(axis) - cropped + min(after[axis], 0);
      if (proved(in_range(at, x.size(axis)))) {
        i[axis] = at;
      } else {
        i[axis] = mode == "reflect"    ? last - abs(last - abs(at))
                  : mode == "circular" ? cropped + (at - cropped) % kept
                                       : at;
      }
    }
    return read_clamped(x, i);
  });
  // With one padded axis, `pad` makes the middle a contiguous read and not a gather. An image stays
  // a plain read, which can be fused into a convolution.
  return amounts.size() == 2 ? pad(x, before, after, folded.element()) : folded;
}

Convert pad_by(const std::string& mode) {
  return [=](Builder& b, Args& args) {
    return padded(b, args.tensor("self"), args.numbers(args.either({"padding", "pad"})),
                  args.text("mode", mode), args.number("value", 0));
  };
}

/// Keeps the elements where `keeps(column - row, diagonal)`.
Convert triangle(const Binary& keeps) {
  return [=](Builder&, Args& args) {
    const Tensor x = args.tensor("self");
    const Expr limit = clamp(args.number("diagonal", 0), -(int64_t{1} << 48), int64_t{1} << 48);
    return compute(x.shape(), [&](const Index& i) {
      return select(keeps(i.back() - i.end()[-2], limit), x(i), 0);
    });
  };
}

Tensor embed_diagonal(const Tensor& x, const Expr& offset, int64_t rows, int64_t columns) {
  const Ints kept = other_axes({rows, columns}, x.rank() + 1);
  const Shape shape = with(Shape(x.rank() + 1, x.size(-1) + abs(offset)), kept, x.shape());
  return compute(shape, [&](const Index& i) {
    return guard(eq(i[columns] - i[rows], offset),
                 x(joined(picked(i, kept), {min(i[rows], i[columns])})), 0);
  });
}

Results diag_embed(Builder& /*b*/, Args& args) {
  const Tensor x = args.tensor("self");
  return embed_diagonal(x, args.number("offset", 0), args.axis("dim1", x.rank() + 1, -2),
                        args.axis("dim2", x.rank() + 1, -1));
}

Results diag(Builder& /*b*/, Args& args) {
  const Tensor x = args.tensor("self");
  return (x.rank() == 1 ? embed_diagonal : diagonal)(x, args.number("diagonal", 0), 0, 1);
}

/// Splits the last three axes into five, reorders those, and merges them into `result`.
Tensor shuffle_pixels(Builder& b, const Tensor& x, const Shape& split, const Ints& order,
                      const Shape& result) {
  const Shape batch = part(x.shape(), 0, x.rank() - 3);
  const Ints axes = joined(sequence(0, x.rank() - 3),
                           mapped(order, [&](int64_t axis) { return axis + x.rank() - 3; }));
  return reshape(permute(view_as(b, x, joined(batch, split)), axes), joined(batch, result));
}

Results pixel_shuffle(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const Expr r = args.integer("upscale_factor"), c = x.size(-3) / (r * r), &h = x.size(-2),
             &w = x.size(-1);
  return shuffle_pixels(b, x, {c, r, r, h, w}, {0, 3, 1, 4, 2}, {c, h * r, w * r});
}

Results pixel_unshuffle(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const Expr r = args.integer("downscale_factor"), &c = x.size(-3), h = x.size(-2) / r,
             w = x.size(-1) / r;
  return shuffle_pixels(b, x, {c, h, r, w, r}, {0, 2, 4, 1, 3}, {c * r * r, h, w});
}

Results channel_shuffle(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const Expr groups = args.number("groups");
  return reshape(
      transpose(view_as(b, x, spliced(x.shape(), 1, 2, {groups, x.size(1) / groups})), 1, 2),
      x.shape());
}

Results cartesian_product(Builder& b, Args& args) {
  const Tensors vectors = args.tensors("tensors");
  if (vectors.size() == 1) return vectors[0];
  const Tensors grids = convert_as("meshgrid", b, {{"tensors", list_of(vectors)}}).tensors();
  return stack(b, mapped(grids, flattened), 1);
}

}  // namespace

Converters rearrangements() {
  return {
      {"clone _to_copy prims.convert_element_type quantized_decomposed.convert_element_type",
       copy_as},
      {"copy", copy_into},
      {"cat concat concatenate",
       [](Builder& b, Args& args) {
         return concatenate(b, args.tensors("tensors"), args.integer("dim", 0));
       }},
      {"stack", stack_tensors},
      {"hstack", stack_at_rank(1, 1)},
      {"vstack row_stack", stack_at_rank(2, 0)},
      {"dstack", stack_at_rank(3, 2)},
      {"column_stack", column_stack},
      {"block_diag", block_diagonal},
      {"_chunk_cat", chunk_and_join},
      {"repeat tile", repeat},
      {"roll", roll},
      {"flip",
       [](Builder&, Args& args) {
         return flip(args.tensor("self"), args.ordered_axes("dims", args.tensor("self").rank()));
       }},
      {"flipud", [](Builder&, Args& args) { return flip(args.tensor("self"), {0}); }},
      {"fliplr", [](Builder&, Args& args) { return flip(args.tensor("self"), {1}); }},
      {"rot90", rotate},
      {"pad constant_pad_nd", pad_by("constant")},
      {"reflection_pad1d reflection_pad2d reflection_pad3d", pad_by("reflect")},
      {"replication_pad1d replication_pad2d replication_pad3d", pad_by("replicate")},
      {"tril", triangle(std::less_equal())},
      {"triu", triangle(std::greater_equal())},
      {"diag", diag},
      {"diag_embed", diag_embed},
      {"diagflat",
       [](Builder&, Args& args) {
         return embed_diagonal(flattened(args.tensor("self")), args.number("offset", 0), 0, 1);
       }},
      {"pixel_shuffle", pixel_shuffle},
      {"pixel_unshuffle", pixel_unshuffle},
      {"channel_shuffle native_channel_shuffle", channel_shuffle},
      {"cartesian_prod", cartesian_product},
  };
}

}  // namespace flambeau::aten
