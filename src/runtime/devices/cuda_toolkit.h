// Finds the libraries of the CUDA toolkit.
#pragma once

#include "base/shared_library.h"

namespace flambeau {

/// `name` is, for example, "nvrtc". Throws an UnsupportedError that says how to install it.
SharedLibrary open_cuda_library(const std::string& name);

}  // namespace flambeau
