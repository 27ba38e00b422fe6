// Float64 by integer arithmetic, for an OpenCL device that lacks it. Long sums, means, sizes and
// Python's numbers use it even where a model's tensors do not.
#pragma once

#include <string>
#include <vector>

#include "expr/expr.h"

namespace flambeau {

/// OpenCL C source, after which `double` is a ulong that holds a float64's bits. Results follow
/// IEEE 754.
extern const char* const kSoftFloatText;

/// As `c_operation`, if `e` takes or gives a float64. Maths functions are computed in float32.
std::optional<std::string> soft_operation(const Expr& e, const std::vector<std::string>& args);

}  // namespace flambeau
