// Each operation as source that means the same in CUDA C and OpenCL C.
#pragma once

#include <string>
#include <vector>

#include "expr/expr.h"

namespace flambeau {

/// Half types are held as their bits.
std::string memory_type(DType type);
/// An index is an int where its range allows, since 64-bit arithmetic takes a GPU several
/// instructions.
std::string register_type(const Expr& e);

std::string c_constant(const Expr& e);
/// A call of a function of abi/math_library.h.
std::string c_call(const std::string& function, const std::vector<std::string>& args);
/// `args` name the values of the operands. The caller must convert the result to `e`'s type.
std::string c_operation(const Expr& e, const std::vector<std::string>& args);

}  // namespace flambeau
