// Views that show the same memory as other numbers: another dtype, a part, or a conjugate.
#pragma once

#include "frontend/aten/args.h"

namespace flambeau::aten {

/// The bytes of the argument `self` as another dtype. If the widths differ, the last axis takes up
/// the difference.
Tensor view_as_dtype(Builder& b, Args& args, DType dtype);

}  // namespace flambeau::aten
