#include "frontend/pt2/symbols.h"

#include "frontend/pt2/python.h"

namespace flambeau {
namespace {

bool is_one_name(const pt2::Size& size) { return size.text.starts_with("Symbol("); }

/// Hints are at least 2, since a size of 0 or 1 would hide its axis from the heuristics.
std::optional<int64_t> hint_for(const pt2::Size& size) {
  if (!is_one_name(size) || !size.hint) return std::nullopt;
  return std::max<int64_t>(*size.hint, 2);
}

/// The limits that PyTorch enforces for a recorded range. It does not enforce a minimum of 2 or
/// less.
Interval enforced(Interval recorded) { return {recorded.lo > 2 ? recorded.lo : 0, recorded.hi}; }

}  // namespace

Expr SymbolTable::declare(const pt2::Size& size, const pt2::Program& program,
                          const std::string& place) {
  const auto& ranges = program.ranges;
  return pt2::parse_sympy(size.text, [&](const std::string& name) {
    if (!meanings_.contains(name)) {
      const Interval range = enforced(ranges.contains(name) ? ranges.at(name) : Interval());
      const std::string label = program.size_names.contains(name) ? program.size_names.at(name)
                                : is_one_name(size)               ? place
                                                                  : "";
      meanings_[name] = symbol(name, range, hint_for(size), label);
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
  if (!is_one_name(size)) return;
  pt2::parse_sympy(size.text, [&](const std::string& name) {
    return meanings_.emplace(name, value).first->second;
  });
}

}  // namespace flambeau
