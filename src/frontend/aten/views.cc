// Operators whose results may share memory with their first argument.
#include <utility>

#include "frontend/aten/families.h"
#include "frontend/aten/reinterpretations.h"
#include "frontend/aten/support/indexing.h"
#include "frontend/aten/support/promotion.h"

namespace flambeau::aten {
namespace {

Results same(Builder& /*b*/, Args& args) { return args.tensor("self"); }

Results convert_type(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const Tensor y = converted(
      args.has("other") ? args.tensor("other").dtype() : args.dtype().value_or(x.dtype()), x);
  return args.flag("copy") && y.dtype() == x.dtype() ? b.emit(Copy(), {y}) : y;
}

Results view(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  if (const std::optional<DType> dtype = args.dtype()) return view_as_dtype(b, args, *dtype);
  return view_as(b, x,
                 args.has("other") ? args.tensor("other").shape()
                                   : args.numbers(args.either({"shape", "size"})));
}

Results flatten_axes(Builder& /*b*/, Args& args) {
  const Tensor x = at_least(1, args.tensor("self"));
  const int64_t first = args.axis("start_dim", x.rank(), 0),
                end = args.axis("end_dim", x.rank(), -1) + 1;
  return reshape(x, spliced(x.shape(), first, end, {element_count(part(x.shape(), first, end))}));
}

Results unflatten_axis(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const int64_t axis = args.axis("dim", x.rank());
  const Shape sizes = view_as(b, full({x.size(axis)}, false), args.numbers("sizes")).shape();
  return reshape(x, spliced(x.shape(), axis, axis + 1, sizes));
}

Results expand_to(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  args.ignore("implicit");
  Shape shape = args.has("other") ? args.tensor("other").shape() : args.numbers("size");
  for (int64_t axis = -std::min(x.rank(), std::ssize(shape)); axis < 0; ++axis) {
    if (shape.end()[axis].is(-1)) shape.end()[axis] = x.size(axis);
  }
  return broadcast_to(b, x, shape);
}

Results squeeze_axes(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  if (args.has("dim") && args.integers("dim").empty()) return x;
  Ints axes = args.axes("dim", x.rank());
  std::erase_if(axes, [&](int64_t axis) {
    if (!x.size(axis).is(1)) {
      b.assume(ne(x.size(axis), 1), "squeeze() was exported for a size other than one");
    }
    return !x.size(axis).is(1);
  });
  return squeeze(x, axes);
}

Results swap_axes(Builder& /*b*/, Args& args) {
  const Tensor x = args.tensor("self");
  const int64_t first = args.axis(args.either({"axis0", "dim0"}), x.rank()),
                second = args.axis(args.either({"axis1", "dim1"}), x.rank());
  return x.rank() == 0 ? x : transpose(x, first, second);
}

Results reverse_axes(Builder& /*b*/, Args& args) {
  const Tensor x = args.tensor("self");
  return permute(x, mapped(every_axis(x), [&](int64_t axis) { return x.rank() - 1 - axis; }));
}

Results move_axes(Builder& /*b*/, Args& args) {
  const Tensor x = args.tensor("self");
  const Ints from = args.ordered_axes("source", x.rank()),
             to = args.ordered_axes("destination", x.rank());
  require(from.size() == to.size(), "expected a destination for each axis that moves");
  const auto with_rest = [&](const Ints& axes) { return joined(axes, other_axes(axes, x.rank())); };
  return permute(x, picked(with_rest(from), inverse_permutation(with_rest(to))));
}

Tensor slice_between(const Tensor& x, int64_t axis, const Expr& from, const Expr& to,
                     const Expr& step = 1) {
  const Expr& size = x.size(axis);
  const auto bound = [&](const Expr& given) {
    return select(given < 0, max(given, -size) + size, min(given, size));
  };
  const auto sane = [&](const Expr& given) {
    return given.as_int() ? clamp(given, -(int64_t{1} << 48), int64_t{1} << 48) : given;
  };
  const Expr start = bound(sane(from)),
             end = proved(to >= int64_t{1} << 48) ? size : bound(sane(to));
  return slice(x, axis, start, ceil_div(max(end - start, 0), step), step);
}

Results slice_view(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const Expr step = args.number("step", 1);
  b.assume(step > 0, "expected a positive step", {step}, "{}");
  return slice_between(x, args.axis("dim", x.rank(), 0), args.number("start", 0),
                       args.number("end", Interval::kMax), step);
}

Tensor narrowed(Builder& b, const Tensor& x, int64_t axis, const Expr& start, const Expr& length) {
  b.assume(start >= 0 && length >= 0 && start + length <= x.size(axis),
           "cannot take {} elements from position {} of {}", {length, start, x.size(axis)});
  return slice(x, axis, start, length);
}

Results narrow(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const int64_t axis = args.axis("dim", x.rank());
  const Expr start = args.is_tensor("start") ? b.item(args.tensor("start")) : args.number("start");
  return narrowed(b, x, axis, from_end(start, x.size(axis)), args.number("length"));
}

Results select_view(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const int64_t axis = args.axis("dim", x.rank());
  const Expr index = args.number("index"), &size = x.size(axis);
  b.assume(-size <= index && index < size, "index {} is out of bounds for a size of {}",
           {index, size});
  return pick(x, axis, from_end(index, size));
}

Tensors pieces(Builder& b, const Tensor& x, int64_t axis, const Exprs& lengths) {
  Expr end = 0;
  Tensors all = mapped(lengths, [&](const Expr& length) {
    return narrowed(b, x, axis, std::exchange(end, end + length), length);
  });
  b.assume(eq(end, x.size(axis)), "the pieces add up to {}, not {}", {end, x.size(axis)});
  return all;
}

Results split(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const int64_t axis = args.axis("dim", x.rank(), 0), count = args.result_count();
  Exprs lengths = args.has("chunks") ? Exprs{ceil_div(x.size(axis), args.number("chunks"))}
                                     : args.numbers(args.either({"split_sizes", "split_size"}));
  if (lengths.size() == 1 && count > 0) {
    const Expr each = lengths[0], rest = x.size(axis) - (count - 1) * each;
    b.assume(rest <= each && (rest > 0 || eq(x.size(axis), 0)),
             cat("the program was exported for ", count, " pieces"));
    lengths = joined(Exprs(count - 1, each), {rest});
  }
  return pieces(b, x, axis, lengths);
}

Convert split_at(std::optional<int64_t> fixed_axis) {
  return [=](Builder& b, Args& args) {
    const Tensor x = args.tensor("self");
    const int64_t axis =
        fixed_axis ? std::min(*fixed_axis, x.rank() - 1) : args.axis("dim", x.rank(), 0);
    const int64_t count = args.result_count();
    const Expr& size = x.size(axis);
    const std::optional<Tensor> given = args.optional_tensor("tensor_indices_or_sections");
    args.ignore("sections");  // `count` already gives it.
    const Exprs listed = args.numbers("indices");
    const Exprs cuts = mapped(sequence(0, count + 1), [&](int64_t i) -> Expr {
      if (i == 0 || i == count) return i == 0 ? 0 : size;
      if (given && given->rank() == 1) return b.item(pick(*given, 0, i - 1));
      return listed.empty() ? size / count * i + min(size % count, i) : listed.at(i - 1);
    });
    return mapped(sequence(0, count),
                  [&](int64_t i) { return slice_between(x, axis, cuts[i], cuts[i + 1]); });
  };
}

Results unbind(Builder& b, Args& args) {
  const Tensor x = args.tensor("self");
  const int64_t axis = args.axis("dim", x.rank(), 0);
  return mapped(pieces(b, x, axis, Exprs(args.result_count(), 1)),
                [&](const Tensor& piece) { return squeeze(piece, {axis}); });
}

Convert diagonal_view(int64_t rows, int64_t columns) {
  return [=](Builder&, Args& args) {
    const Tensor x = args.tensor(args.either({"A", "self"}));
    return diagonal(x, args.number("offset", 0), args.axis("dim1", x.rank(), rows),
                    args.axis("dim2", x.rank(), columns));
  };
}

Results unfold(Builder& b, Args& args) {
  const Tensor given = args.tensor("self"), x = at_least(1, given);
  const int64_t axis = args.axis("dimension", x.rank());
  const Expr size = args.number("size"), step = args.number("step");
  b.assume(size <= x.size(axis), "a window of {} does not fit in {}", {size, x.size(axis)});
  const Tensor windows = compute(
      joined(with(x.shape(), axis, (x.size(axis) - size) / step + 1), {size}), [&](const Index& i) {
        return x(with(part(i, 0, x.rank()), axis, i[axis] * step + i.back()));
      });
  return given.rank() == 0 ? pick(windows, 0, 0) : windows;
}

Results as_strided(Builder& b, Args& args) {
  args.ignore("self");
  return strided(b, args.tensor("storage"), args.numbers("size"), args.numbers("stride"),
                 args.number("storage_offset", 0));
}

/// Keeps the storage as it is. What is added is uninitialised in PyTorch, and zero here.
Results resize_storage(Builder& b, Args& args) {
  if (args.has("memory_format")) refuse({"a resize with no memory format", "one with"});
  const Tensor memory = args.tensor("storage");
  const Shape shape = args.numbers("size");
  if (shape == args.tensor("self").shape()) {
    return strided(b, memory, shape, args.numbers("self_stride"), 0);
  }
  return compute(shape, [&](const Index& i) { return read_or(memory, {flatten(i, shape)}, 0); });
}

Convert at_least_rank(int64_t rank) {
  return [=](Builder&, Args& args) {
    return mapped(args.has("self") ? Tensors{args.tensor("self")} : args.tensors("tensors"),
                  [&](const Tensor& x) { return with_axes(rank, x); });
  };
}

Results meshgrid(Builder& /*b*/, Args& args) {
  const Tensors vectors = mapped(args.tensors("tensors"), flattened);
  Ints order = sequence(0, std::ssize(vectors));
  if (args.text("indexing") == "xy" && order.size() > 1) std::swap(order[0], order[1]);
  const Shape shape = mapped(order, [&](int64_t i) { return vectors[i].size(0); });
  return mapped(sequence(0, std::ssize(order)), [&](int64_t i) {
    return expand(along(vectors[i], order[i], std::ssize(order)), shape);
  });
}

}  // namespace

Converters views() {
  using enum Aliasing;
  return {
      {"alias detach positive lift_fresh", same, Always},
      {"contiguous", same, ByStrides},
      {"to type_as", convert_type, ByStrides},
      {"view view_as _unsafe_view", view, Always},
      {"reshape reshape_as", view, ByStrides},
      {"flatten ravel", flatten_axes, ByStrides},
      {"unflatten", unflatten_axis, Always},
      {"expand expand_as broadcast_to", expand_to, Always},
      {"squeeze", squeeze_axes, Always},
      {"unsqueeze",
       [](Builder&, Args& args) {
         return unsqueeze(args.tensor("self"), args.axis("dim", args.tensor("self").rank() + 1));
       },
       Always},
      {"permute",
       [](Builder&, Args& args) {
         const Tensor x = args.tensor("self");
         require(std::ssize(args.axes("dims", x.rank())) == x.rank(), "expected each axis once");
         return permute(x, args.ordered_axes("dims", x.rank()));
       },
       Always},
      {"transpose swapaxes swapdims", swap_axes, Always},
      {"t mT", [](Builder&, Args& args) { return transposed(args.tensor("self")); }, Always},
      {"numpy_T", reverse_axes, Always},
      {"movedim moveaxis", move_axes, Always},
      {"slice", slice_view, Always},
      {"narrow", narrow, Always},
      {"select", select_view, Always},
      {"split unsafe_split split_with_sizes unsafe_split_with_sizes chunk unsafe_chunk", split,
       Always},
      {"tensor_split", split_at(std::nullopt), Always},
      {"vsplit", split_at(0), Always},
      {"hsplit", split_at(1), Always},
      {"dsplit", split_at(2), Always},
      {"unbind", unbind, Always},
      {"diagonal", diagonal_view(0, 1), Always},
      {"linalg_diagonal", diagonal_view(-2, -1), Always},
      {"unfold", unfold, Always},
      {"as_strided", as_strided, Always},
      {"resize_", resize_storage, Always},
      {"atleast_1d", at_least_rank(1), Always},
      {"atleast_2d", at_least_rank(2), Always},
      {"atleast_3d", at_least_rank(3), Always},
      {"broadcast_tensors",
       [](Builder& b, Args& args) { return broadcast(b, args.tensors("tensors")); }, Always},
      {"meshgrid", meshgrid, Always},
  };
}

}  // namespace flambeau::aten
