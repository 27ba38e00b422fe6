// Float64 by integer arithmetic, for an OpenCL device that lacks it. Long sums, means, sizes and
// Python's numbers use it even where a model's tensors do not.
#pragma once

#include <string>
#include <vector>

#include "expr/expr.h"

namespace flambeau {

/// OpenCL C, in which `double` then names the bits of one. Results are those of IEEE 754.
extern const char* const kSoftFloatText;

/// As `c_operation`, if `e` takes or gives a float64. A call is made in float32.
std::optional<std::string> soft_operation(const Expr& e, const std::vector<std::string>& args);

}  // namespace flambeau
