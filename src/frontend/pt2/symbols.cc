#include "frontend/pt2/symbols.h"

#include "frontend/pt2/python.h"

namespace flambeau {

Interval enforced(Interval recorded) { return {recorded.lo > 2 ? recorded.lo : 0, recorded.hi}; }

Expr SymbolTable::declare(const pt2::Size& size, const std::map<std::string, Interval>& ranges) {
  return pt2::parse_sympy(size.text, [&](const std::string& name) {
    if (!meanings_.contains(name)) {
      meanings_[name] =
          symbol(name, enforced(ranges.contains(name) ? ranges.at(name) : Interval()));
    }
    return meanings_.at(name);
  });
}

std::optional<Expr> SymbolTable::find(const std::string& name) const {
  return meanings_.contains(name) ? std::optional(meanings_.at(name)) : std::nullopt;
}

std::optional<Expr> SymbolTable::find(const pt2::Size& size) const {
  bool known = true;
  const Expr value = pt2::parse_sympy(size.text, [&](const std::string& name) {
    known = known && meanings_.contains(name);
    return find(name).value_or(1);
  });
  return known ? std::optional(value) : std::nullopt;
}

void SymbolTable::adopt(const pt2::Size& size, const Expr& value) {
  if (!size.text.starts_with("Symbol(")) return;
  pt2::parse_sympy(size.text, [&](const std::string& name) {
    return meanings_.emplace(name, value).first->second;
  });
}

}  // namespace flambeau
