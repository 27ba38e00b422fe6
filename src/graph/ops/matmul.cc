#include "graph/ops/matmul.h"

#include <cmath>

#include "expr/dot.h"
#include "expr/traverse.h"
#include "loops/views.h"

namespace flambeau {
namespace {

void require_matrices(const TensorType& x) {
  require(x.rank() >= 2 && x.dtype != DType::Bool, "expected matrices of numbers, got ", x);
}

/// The last two axes, swapped if `transposed`.
template <class T>
std::vector<T> oriented(std::vector<T> axes, bool transposed) {
  if (transposed) std::iter_swap(axes.end() - 1, axes.end() - 2);
  return axes;
}

Tensor contract(const Tensor& left, const Tensor& right,
                const std::function<Expr(const Expr&, const Expr&)>& product) {
  const int64_t last = left.rank() - 1;
  return compute(with(left.shape(), last, right.size(-1)), [&](const Index& i) {
    return reduce_over(Combiner::Sum, {left.size(last)}, [&](const Index& k) {
      return product(left(with(i, last, k[0])), right(with(i, last - 1, k[0])));
    });
  });
}

Shape packed_shape(const Shape& batch, const Expr& depth, const Expr& columns) {
  return joined(batch, {ceil_div(columns, kPanelWidth), depth, kPanelWidth});
}

}  // namespace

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

Tensor Matmul::define(const Tensors& in) const {
  const int64_t last = in[kRight].rank() - 1;
  return contract(widen(in[kLeft]),
                  widen(transposed ? transpose(in[kRight], last - 1, last) : in[kRight]),
                  std::multiplies());
}

TensorType Pack::infer(Operands& in) const {
  in.require_count(1, 1);
  require_matrices(in[0]);
  const Shape shape = oriented(in[0].shape, transposed);
  const int64_t batch = in[0].rank() - 2;
  return {in[0].dtype, packed_shape(part(shape, 0, batch), shape[batch], shape.back())};
}

Tensor Pack::define(const Tensors& in) const {
  const Shape shape = oriented(in[0].shape(), transposed);
  const int64_t batch = in[0].rank() - 2;
  return compute(packed_shape(part(shape, 0, batch), shape[batch], shape.back()),
                 [&](const Index& i) {
                   const Index at =
                       joined(part(i, 0, batch), {i[batch + 1], i[batch] * kPanelWidth + i.back()});
                   return read_or(in[0], oriented(at, transposed), 0);
                 });
}

Tensor Pack::unpack(const Tensor& packed, const Expr& columns) const {
  const int64_t batch = packed.rank() - 3;
  const Shape shape = joined(part(packed.shape(), 0, batch), {packed.size(-2), columns});
  return compute(oriented(shape, transposed), [&](const Index& index) {
    const Index i = oriented(index, transposed);
    return packed(
        joined(part(i, 0, batch), {i.back() / kPanelWidth, i[batch], i.back() % kPanelWidth}));
  });
}

TensorType PackedMatmul::infer(Operands& in) const {
  in.require_count(2, 2);
  require_matrices(in[0]);
  const Shape& left = in[0].shape;
  in.assume_type(
      1, "packed operand",
      {in[0].dtype, packed_shape(part(left, 0, in[0].rank() - 2), left.back(), columns)});
  const bool paired = compute == Compute::Bf16;
  require(!paired || in[0].dtype == DType::I32, "pairs are held in int32s, not in ", in[0]);
  return {paired ? DType::F32 : widened(in[0].dtype), with(left, in[0].rank() - 1, columns)};
}

Tensor PackedMatmul::define(const Tensors& in) const {
  const Tensor right = Pack().unpack(in[1], columns);
  if (compute != Compute::Bf16) return Matmul().define({in[0], right});
  return contract(in[0], right, [](const Expr& a, const Expr& b) {
    return dot({DType::BF16, DType::BF16}, a, b, cast(DType::F32, 0));
  });
}

}  // namespace flambeau
