// Large matmuls on an NVIDIA GPU.
#pragma once

#include "runtime/vm/callees.h"

namespace flambeau {

/// The function of abi/library_matmul.h. Throws an UnsupportedError if there is no cuBLASLt.
Callee cublas_matmul();

}  // namespace flambeau
