#include "graph/ops/matmul.h"

namespace flambeau {

void require_matrices(const TensorType& x) {
  require(x.rank() >= 2 && x.dtype != DType::Bool, "expected matrices of numbers, got ", x);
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
  in.assume_type(kRight, "right operand", {in[kLeft].dtype, oriented(right, transposed)});
  return {widened(in[kLeft].dtype), with(left, in[kLeft].rank() - 1, columns)};
}

// Columns stay whole, since a part of a weight would be stored beside the rest of it.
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

}  // namespace flambeau
