#include "frontend/aten/support/indexing.h"

namespace flambeau::aten {

Ints other_axes(const Ints& axes, int64_t rank) {
  Ints rest = sequence(0, rank);
  std::erase_if(rest, [&](int64_t axis) { return contains(axes, axis); });
  return rest;
}

Tensor with_axes(int64_t rank, const Tensor& x) {
  return rank == 3 && x.rank() < 3 ? unsqueeze(at_least(2, x), 2) : at_least(rank, x);
}

Tensor diagonal(const Tensor& x, const Expr& offset, int64_t rows, int64_t columns) {
  const Ints kept = other_axes({rows, columns}, x.rank());
  const Expr down = max(-offset, 0), right = max(offset, 0);
  const Expr length = max(min(x.size(rows) - down, x.size(columns) - right), 0);
  return compute(joined(picked(x.shape(), kept), {length}), [&](const Index& i) {
    return x(
        with(with(Index(x.rank()), kept, i), {rows, columns}, {i.back() + down, i.back() + right}));
  });
}

Tensor strided(Builder& b, const Tensor& memory, const Shape& shape, const Exprs& strides,
               const Expr& offset) {
  require(shape.size() == strides.size(), "expected one stride for each size");
  const auto at = [&](const Index& i) {
    return std::inner_product(i.begin(), i.end(), strides.begin(), offset);
  };
  const Expr last = at(mapped(shape, [](const Expr& size) { return size - 1; }));
  b.assume(eq(element_count(shape), 0) || (offset >= 0 && last < memory.size(0)),
           "the view reaches element {} of a storage of {}", {last, memory.size(0)});
  return compute(shape, [&](const Index& i) { return memory({at(i)}); });
}

Tensor gather_along(const Tensor& x, int64_t axis, const Tensor& positions) {
  return compute(positions.shape(), [&](const Index& i) {
    return read_clamped(x, with(i, axis, as_index(positions(i))));
  });
}

Tensor take_along(const Tensor& x, int64_t axis, const Tensor& positions) {
  const int64_t end = axis + positions.rank();
  return compute(spliced(x.shape(), axis, axis + 1, positions.shape()), [&](const Index& i) {
    return read_clamped(x, spliced(i, axis, end, {as_index(positions(part(i, axis, end)))}));
  });
}

Tensor true_offsets(Builder& b, const Tensor& mask) {
  const Tensor flags = b.emit(flattened(cast(DType::Bool, mask)));
  constexpr int64_t kBlock = TrueOffsets::kBlock;
  const Tensor counts = b.emit(compute({ceil_div(flags.size(0), kBlock)}, [&](const Index& i) {
    return cast(DType::I64, reduce_over(Combiner::Sum, {min(flags.size(0) - i[0] * kBlock, kBlock)},
                                        [&](const Index& k) {
                                          return cast(DType::I32, flags({i[0] * kBlock + k[0]}));
                                        }));
  }));
  const Tensor ends = b.emit(Scan{Combiner::Sum, 0}, {counts});
  const Expr count =
      b.item(Tensor({}, read_or(ends, {ends.size(0) - 1}, 0)), {0, flags.size(0)->range.hi});
  return b.emit(TrueOffsets{count}, {flags, ends});
}

Tensors true_coordinates(Builder& b, const Tensor& mask) {
  const Tensor offsets = true_offsets(b, mask);
  return mapped(unflatten(max(as_index(offsets.element()), 0), mask.shape()),
                [&](const Expr& i) { return Tensor(offsets.shape(), cast(DType::I64, i)); });
}

Tensor advanced_index(Builder& b, const Tensor& x,
                      const std::vector<std::optional<Tensor>>& indices, bool checked) {
  Ints axes;
  Tensors positions;
  int64_t axis = 0;
  for (const std::optional<Tensor>& index : indices) {
    if (!index) {
      ++axis;
    } else if (index->dtype() == DType::Bool || index->dtype() == DType::U8) {
      require(index->rank() > 0 && axis + index->rank() <= x.rank(),
              "the mask does not fit the tensor");
      positions = joined(
          std::move(positions),
          true_coordinates(b, with_shape(b, *index, part(x.shape(), axis, axis + index->rank()))));
      while (axes.size() < positions.size()) axes.push_back(axis++);
    } else {
      const Expr size = cast(DType::I64, x.size(axis));
      positions.push_back(checked ? checked_positions(b, *index, x.size(axis), Negatives::FromEnd)
                                  : transform(cast(DType::I64, *index),
                                              [&](const Expr& i) { return from_end(i, size); }));
      axes.push_back(axis++);
    }
  }
  if (axes.empty()) return x;
  positions = broadcast(b, positions);
  // The new axes replace the indexed ones in place if those are adjacent, and otherwise go first.
  const int64_t first = axes.back() - axes[0] + 1 == std::ssize(axes) ? axes[0] : 0,
                end = first + positions[0].rank();
  const Ints kept = other_axes(axes, x.rank());
  const Shape rest = picked(x.shape(), kept);
  return compute(spliced(rest, first, first, positions[0].shape()), [&](const Index& i) {
    const Index chosen =
        mapped(positions, [&](const Tensor& p) { return as_index(p(part(i, first, end))); });
    return read_clamped(
        x, with(with(Index(x.rank()), axes, chosen), kept, spliced(i, first, end, {})));
  });
}

}  // namespace flambeau::aten
