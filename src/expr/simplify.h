// The rules that `make` applies. Each returns nothing where it has nothing better.
#pragma once

#include "expr/expr.h"

namespace flambeau {

/// Evaluates an operation whose operands are all constants.
std::optional<Expr> evaluate_constant(const ExprNode& node);

/// Algebra, for an operation on indices. Data never passes here: `x - x` may be NaN.
std::optional<Expr> simplify_index(Kind kind, const Exprs& args);

}  // namespace flambeau
