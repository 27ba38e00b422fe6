// Random numbers, by Philox4x32-10. An element depends only on the draw's key and its own row-major
// offset, and so not on the threads or the schedule.
#pragma once

#include "frontend/aten/support/shapes.h"

namespace flambeau::aten {

/// The binary digits in the significand of a float of 16 bits or more.
inline int digits_of(DType dtype) {
  return dtype == DType::F64 ? 53 : dtype == DType::F32 ? 24 : dtype == DType::F16 ? 11 : 8;
}

/// One draw, with 128 random bits for each element of a shape. Call only one of its methods, since
/// they all use the same bits.
class Noise {
 public:
  Noise(Builder& b, Shape shape);

  /// As uint64.
  Tensor bits() const;
  /// In [0, 1), with as many digits as `dtype` has.
  Tensor uniform(DType dtype) const;
  /// These two are not rounded to a half type. A complex normal number has a variance of one.
  Tensor exponential(DType dtype) const;
  Tensor normal(DType dtype) const;

 private:
  Expr fraction(int64_t which, DType dtype, int digits) const;

  Shape shape_;
  Exprs words_;  ///< Four uint32s.
};

/// Dropout: returns `x` with each element zeroed with probability `p` and the rest scaled up, and
/// then the mask of kept elements, which has the shape `mask`.
Tensors drop_out(Builder& b, const Tensor& x, double p, const Shape& mask);

}  // namespace flambeau::aten
