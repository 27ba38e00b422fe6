// The text before the kernels. It holds all that differs between CUDA C and OpenCL C.
#pragma once

#include <string>

#include "base/target.h"

namespace flambeau {

std::string prelude(Backend backend, bool with_special_functions, bool soft_float);

/// Whether CUDA C and OpenCL C both have this function of abi/math_library.h, for float and for
/// double. The prelude defines the others, with names that begin with "special_". Those take
/// doubles, or floats where float64 is emulated.
bool is_built_in(std::string_view function);

}  // namespace flambeau
