// The discrete Fourier transform of any length, fixed or dynamic, in n log n.
#pragma once

#include "frontend/aten/support/shapes.h"

namespace flambeau::aten {

enum class Direction : uint8_t { Forward, Inverse };

/// The first `kept` frequencies of a complex tensor along `axis`. Neither direction is scaled.
Tensor dft(Builder& b, const Tensor& z, int64_t axis, Direction direction, const Expr& kept);

/// The real signal of length `n` whose spectrum along `axis` begins with `z`, and is Hermitian.
Tensor hermitian_dft(Builder& b, const Tensor& z, int64_t axis, Direction direction, const Expr& n);

}  // namespace flambeau::aten
