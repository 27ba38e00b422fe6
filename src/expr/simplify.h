// The simplification rules that `make` applies. Each returns nullopt if it cannot simplify.
#pragma once

#include "expr/expr.h"

namespace flambeau {

/// Evaluates an operation whose operands are all constants.
std::optional<Expr> evaluate_constant(const ExprNode& node);

/// Applies algebraic identities to an operation on indices. They do not hold for tensor data, where
/// `x - x` may be NaN.
std::optional<Expr> simplify_index(Kind kind, const Exprs& args);

}  // namespace flambeau
