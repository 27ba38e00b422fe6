#include "passes/lower/multiplier.h"

#include "loops/views.h"

namespace flambeau {

Tensor Multiplier::narrow(const Tensor& x, int64_t axis) const {
  if (compute != Compute::Bf16) return x;
  if (for_gpu) return cast(DType::BF16, x);
  const Expr half = ceil_div(x.size(axis), 2);
  return flambeau::compute(with(x.shape(), axis, half), [&](const Index& i) {
    const auto bits = [&](const Expr& element) {
      return cast(DType::I32, bitcast(DType::I16, cast(DType::BF16, element)));
    };
    return (bits(x(i)) & 0xFFFF) | bits(read_or(x, with(i, axis, i[axis] + half), 0)) << 16;
  });
}

Value Multiplier::multiply(Builder& b, const Tensor& left, const Tensor& right,
                           bool transposed) const {
  if (for_gpu) return b.emit(Gemm{transposed, compute}, {left, right});
  return b.emit(PackedMatmul{right.size(transposed ? -2 : -1), compute},
                {left, b.emit(Pack{transposed}, {right})});
}

}  // namespace flambeau
