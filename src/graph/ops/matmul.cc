#include "graph/ops/matmul.h"

#include "loops/views.h"

namespace flambeau {

void require_matrices(const TensorType& x) {
  require(x.rank() >= 2 && x.dtype != DType::Bool, "expected matrices of numbers, got ", x);
}

DType factor_beside(DType left, DType right) {
  return left == DType::F32 && is_half(right) ? right : left;
}

Exprs oriented(Exprs axes, bool transposed) {
  if (transposed) std::iter_swap(axes.end() - 1, axes.end() - 2);
  return axes;
}

TensorType Matmul::infer(Operands& in) const {
  in.require_count(2, 2);
  require_matrices(in[kLeft]);
  require_matrices(in[kRight]);
  const Shape& left = in[kLeft].shape;
  const Expr columns = oriented(in[kRight].shape, transposed).back();
  const Shape right = joined(part(left, 0, in[kLeft].rank() - 2), {left.back(), columns});
  in.assume_type(kRight, "right operand",
                 {factor_beside(in[kLeft].dtype, in[kRight].dtype), oriented(right, transposed)});
  return {widened(in[kLeft].dtype), with(left, in[kLeft].rank() - 1, columns)};
}

// A slice of the columns is not moved to the operands, since the slice of the weight would be
// stored in addition to the whole weight.
OperandAxes Matmul::operand_axes(int64_t axis, int64_t rank) {
  if (axis < rank - 2) return {{kLeft, axis}, {kRight, axis}};
  return axis == rank - 2 ? OperandAxes{{kLeft, axis}} : OperandAxes();
}

Tensor Matmul::define(const Tensors& in) const {
  const Tensor left = widen(in[kLeft]), right = widen(in[kRight]);
  const int64_t last = left.rank() - 1;
  const Expr columns = oriented(right.shape(), transposed).back();
  return compute(with(left.shape(), last, columns), [&](const Index& i) {
    return reduce_over(Combiner::Sum, {left.size(last)}, [&](const Index& k) {
      return left(with(i, last, k[0])) * right(oriented(with(i, last - 1, k[0]), transposed));
    });
  });
}

TensorType GroupedMatmul::infer(Operands& in) {
  in.require_count(3, 3);
  require_floating(in[kLeft]);
  require(in[kLeft].rank() == 2 && in[kRight].rank() == 3, "expected a matrix and a batch of them");
  const Shape &left = in[kLeft].shape, &right = in[kRight].shape;
  in.assume_type(kRight, "right operand",
                 {factor_beside(in[kLeft].dtype, in[kRight].dtype), with(right, 1, left[1])});
  in.assume_type(kEnds, "table of ends", {DType::I64, {right[0]}});
  in.assume(right[0] > 0, "expected at least one group");
  return {widened(in[kLeft].dtype), {left[0], right[2]}};
}

Tensor GroupedMatmul::define(const Tensors& in) {
  const Tensor left = expand(in[kLeft], joined({in[kEnds].size(0)}, in[kLeft].shape()));
  return pick_groups(Matmul().define({left, in[kRight]}), in[kEnds]);
}

Tensor GroupedMatmul::pick_groups(const Tensor& products, const Tensor& ends) {
  return compute(part(products.shape(), 1), [&](const Index& i) {
    const Expr passed = reduce_over(Combiner::Sum, {ends.size(0) - 1}, [&](const Index& k) {
      return cast(DType::I64, cast(DType::Index, ends(k)) <= i[0]);
    });
    return products(joined({cast(DType::Index, passed)}, i));
  });
}

Range GroupedMatmul::rows_of(const Tensor& ends, const Expr& group, const Expr& rows) {
  const auto end_of = [&](const Expr& k) {
    return clamp(cast(DType::Index, read_or(ends, {k}, 0)), 0, rows);
  };
  const Expr first = end_of(group - 1);
  return {first, max(select(group + 1 < ends.size(0), end_of(group), rows) - first, 0)};
}

}  // namespace flambeau
