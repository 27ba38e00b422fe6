// Reinterpreting views: another dtype, the real or imaginary part, or the conjugate.
#pragma once

#include "frontend/aten/args.h"

namespace flambeau::aten {

/// As `self.view(dtype)`. If the element sizes differ, the last axis changes length to match.
Tensor view_as_dtype(Builder& b, Args& args, DType dtype);

}  // namespace flambeau::aten
