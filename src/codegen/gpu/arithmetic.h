// Each operation as C that both dialects read alike.
#pragma once

#include <string>
#include <vector>

#include "expr/expr.h"

namespace flambeau {

/// Half types are held as their bits.
std::string memory_type(DType type);
/// An index is an int where its range allows: a GPU takes several steps over a long.
std::string register_type(const Expr& e);

std::string c_constant(const Expr& e);
/// Of a function of abi/math_library.h.
std::string c_call(const std::string& function, const std::vector<std::string>& args);
/// `args` name the values of the operands. The result is still to be converted to its own type.
std::string c_operation(const Expr& e, const std::vector<std::string>& args);

}  // namespace flambeau
