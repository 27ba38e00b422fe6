// Ways of indexing a tensor that several converter files share.
#pragma once

#include "frontend/aten/checks.h"

namespace flambeau::aten {

/// The axes below `rank` that are not among `axes`.
Ints other_axes(const Ints& axes, int64_t rank);
/// As torch.atleast_1d, 2d and 3d.
Tensor with_axes(int64_t rank, const Tensor& x);
/// Drops two axes, and adds a last one that runs along their diagonal.
Tensor diagonal(const Tensor& x, const Expr& offset, int64_t rows, int64_t columns);
/// A view of flat memory.
Tensor strided(Builder& b, const Tensor& memory, const Shape& shape, const Exprs& strides,
               const Expr& offset);
/// As torch.gather: the result has the shape of `positions`, which give the index along `axis`.
Tensor gather_along(const Tensor& x, int64_t axis, const Tensor& positions);
/// As numpy.take: replaces `axis` by the axes of `positions`.
Tensor take_along(const Tensor& x, int64_t axis, const Tensor& positions);

/// The row-major offsets of the true elements, as an int64 vector whose size depends on the data.
Tensor true_offsets(Builder& b, const Tensor& mask);
/// The coordinates of the true elements, as one vector for each axis.
Tensors true_coordinates(Builder& b, const Tensor& mask);

/// `x[indices]` in NumPy's advanced indexing, where nullopt is `:`. An index out of range is an
/// error if `checked`, and is otherwise clamped.
Tensor advanced_index(Builder& b, const Tensor& x,
                      const std::vector<std::optional<Tensor>>& indices, bool checked = true);

}  // namespace flambeau::aten
