// Copying between tensors whose elements lie in different orders.
#pragma once

#include "runtime/memory.h"

namespace flambeau {

/// They have one dtype and one shape, are in the host's memory, and do not overlap.
void copy_elements(const TensorView& to, const TensorView& from, int threads);

}  // namespace flambeau
