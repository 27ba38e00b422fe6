// Large matmuls on an NVIDIA GPU.
#pragma once

#include "runtime/vm/callees.h"

namespace flambeau {

/// Throws an UnsupportedError if there is no cuBLASLt.
void load_cublas();
void cublas_matmul(const builtin::LibraryMatmul<InCall>& call, CallFrame& frame);

}  // namespace flambeau
