#include "expr/traverse.h"

#include <unordered_set>

#include "base/containers.h"
#include "base/error.h"

namespace flambeau {
namespace {

using ExprSet = std::unordered_set<Expr>;

void collect(const Expr& e, ExprSet& seen, Exprs& order) {
  if (!seen.insert(e).second) return;
  for (const Expr& arg : e.args()) collect(arg, seen, order);
  order.push_back(e);
}

bool search(const Expr& e, const Expr& part, ExprSet& seen) {
  if (e == part) return true;
  if ((e->mentions & part->mentions) != part->mentions || !seen.insert(e).second) return false;
  return std::ranges::any_of(e.args(), [&](const Expr& arg) { return search(arg, part, seen); });
}

Expr replace(const Expr& e, uint64_t wanted, ExprMap& done) {
  if (const auto found = done.find(e); found != done.end()) return found->second;
  if ((e->mentions & wanted) == 0) return e;
  Expr result =
      rebuild(e, mapped(e.args(), [&](const Expr& arg) { return replace(arg, wanted, done); }));
  done.emplace(e, result);
  return result;
}

}  // namespace

Exprs nodes_of(const Expr& e) {
  ExprSet seen;
  Exprs order;
  collect(e, seen, order);
  return order;
}

Exprs nodes_of(const Expr& e, Kind kind) {
  Exprs nodes = nodes_of(e);
  std::erase_if(nodes, [&](const Expr& node) { return node.kind() != kind; });
  return nodes;
}

bool depends_on(const Expr& e, const Expr& part) {
  ExprSet seen;
  return search(e, part, seen);
}

Exprs free_variables(const Expr& e) {
  Exprs variables = nodes_of(e, Kind::Var);
  for (const Expr& reduction : nodes_of(e, Kind::Reduce)) {
    for (const Expr& bound : counters_of(reduction)) std::erase(variables, bound);
  }
  return variables;
}

Expr substitute(const Expr& e, const ExprMap& replacements) {
  uint64_t wanted = 0;
  for (const auto& [from, to] : replacements) wanted |= from->mentions;
  ExprMap done = replacements;
  return replace(e, wanted, done);
}

Expr substitute(const Expr& e, const Exprs& from, const Exprs& to) {
  ExprMap replacements;
  for (size_t i = 0; i < from.size(); ++i) replacements.emplace(from[i], to.at(i));
  return substitute(e, replacements);
}

Expr rewrite(const Expr& e, const std::function<Expr(const Expr&)>& change) {
  ExprMap done;
  for (const Expr& node : nodes_of(e)) {
    done.emplace(node, change(rebuild(
                           node, mapped(node.args(), [&](const Expr& a) { return done.at(a); }))));
  }
  return done.at(e);
}

int64_t guess(const Expr& index, int64_t otherwise) {
  const Expr value = rewrite(index, [&](const Expr& e) {
    if (e.kind() == Kind::Load) return cast(e.type(), 0);
    if (e.kind() != Kind::Var) return e;
    return cast(e.type(), std::clamp(e->hint.value_or(otherwise), e->range.lo, e->range.hi));
  });
  return value.as_int().value_or(otherwise);
}

Expr with_guesses(const Expr& e) {
  ExprMap guesses;
  for (const Expr& size : free_variables(e)) {
    if (size.type() == DType::Index) guesses.emplace(size, guess(size));
  }
  return substitute(e, guesses);
}

int64_t constant(const Expr& index) {
  invariant(index.as_int().has_value());
  return index->value;
}

}  // namespace flambeau
