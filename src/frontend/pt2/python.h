// Python's arithmetic on sizes. An int is an index, and a float is an f64.
#pragma once

#include <functional>

#include "expr/expr.h"
#include "io/lexer.h"

namespace flambeau::pt2 {

/// Applies an operator or function by its Python name, such as "floordiv" or "torch.sym_max", or by
/// its sympy name. Throws an UnsupportedError for one that is unknown.
Expr apply_python(std::string_view function, const Exprs& args);
bool is_python_function(std::string_view function);

/// Reads what follows a name that is not a function, such as the rest of `L['x'].size()[0]`.
using NameReader = std::function<Expr(const std::string& name, Lexer&)>;

/// Parses Python text: a guard, or a key of the range constraints.
Expr parse_python(std::string_view text, const NameReader& read_name);

/// Parses sympy's `srepr`, in which sizes are recorded.
Expr parse_sympy(std::string_view text,
                 const std::function<Expr(const std::string&)>& symbol_named);

}  // namespace flambeau::pt2
