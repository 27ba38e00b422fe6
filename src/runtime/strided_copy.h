// Copying between tensors whose elements lie in different orders.
#pragma once

#include "runtime/memory.h"

namespace flambeau {

/// The two tensors have the same dtype and shape, are in host memory, and do not overlap.
void copy_elements(const TensorView& to, const TensorView& from, int threads);

}  // namespace flambeau
