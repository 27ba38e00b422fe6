// Walks over expressions. Each visits a shared node once.
#pragma once

#include <functional>
#include <unordered_map>

#include "expr/expr.h"

namespace flambeau {

using ExprMap = std::unordered_map<Expr, Expr>;

/// Every distinct node, each after its arguments.
Exprs nodes_of(const Expr& e);
Exprs nodes_of(const Expr& e, Kind kind);

/// Whether `part` occurs anywhere inside `e`.
bool depends_on(const Expr& e, const Expr& part);

/// The variables that no reduction inside `e` binds.
Exprs free_variables(const Expr& e);

/// Replaces all the keys at once, and simplifies the expressions that contained them.
Expr substitute(const Expr& e, const ExprMap& replacements);
Expr substitute(const Expr& e, const Exprs& from, const Exprs& to);

/// Rebuilds from the leaves up; `change` sees each node with its arguments already changed.
Expr rewrite(const Expr& e, const std::function<Expr(const Expr&)>& change);

/// Estimates an index, for heuristics only. Each symbol counts as its hint, any other variable as
/// `otherwise`, and every load as zero.
int64_t guess(const Expr& index, int64_t otherwise = 64);
/// `e` with each index variable replaced by its guess.
Expr with_guesses(const Expr& e);

/// The value of an index that the caller knows to be a constant.
int64_t constant(const Expr& index);

}  // namespace flambeau
