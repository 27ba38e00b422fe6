// The C library's functions that expressions may call.
#pragma once

#include <span>
#include <string_view>

namespace flambeau {

struct MathFunction {
  std::string_view name;
  int arity;
  double (*call)(double, double);  ///< A unary function ignores its second argument.
};

/// Stored kernels call these by position, so the list only ever grows at its end.
std::span<const MathFunction> math_library();

/// Null if there is none of that name.
const MathFunction* find_math_function(std::string_view name);

}  // namespace flambeau
