#include "expr/print.h"

#include <array>
#include <charconv>
#include <ostream>

#include "base/containers.h"
#include "base/text.h"
#include "expr/dot.h"
#include "expr/polynomial.h"
#include "expr/syntax.h"
#include "expr/traverse.h"

namespace flambeau {
namespace {

constexpr int kSum = 6, kProduct = 7, kTightest = 8;

std::string parenthesised(const std::string& text, bool needed) {
  return needed ? cat("(", text, ")") : text;
}

std::string print_constant(const Expr& e) {
  if (e.type() == DType::Bool) return e.is(1) ? "true" : "false";
  if (e.type() == DType::Index) return cat(e->value);
  if (!is_float(e.type())) return cat(e.type(), "(", e->value, ")");
  const double value = e.as_real().value_or(0);
  std::array<char, 32> digits{};
  char* end = e.type() == DType::F64
                  ? std::to_chars(digits.begin(), digits.end(), value).ptr
                  : std::to_chars(digits.begin(), digits.end(), static_cast<float>(value)).ptr;
  std::string text(digits.begin(), end);
  if (text.find_first_of(".en") == std::string::npos) text += ".0";
  return e.type() == DType::F64 ? text : cat(e.type(), "(", text, ")");
}

/// Whether a repeated node gets a name. Without names, the text of a chain such as x = x * x would
/// double at each step.
bool worth_naming(const Expr& e) {
  if (e.type() == DType::Index) return !nodes_of(e, Kind::Load).empty();
  return e.kind() != Kind::Load && e.kind() != Kind::Buffer && !e.args().empty();
}

/// Terms and factors are sorted, so that the text does not depend on the order in which variables
/// were created. But those that hold a `$` name are not, since it must be defined before it is
/// used.
bool has_name(const std::string& text) { return text.find('$') != std::string::npos; }

}  // namespace

std::string ExprPrinter::print(const Expr& e) {
  shared_.clear();
  shared_count_ = 0;
  std::unordered_set<Expr> used;
  for (const Expr& node : nodes_of(e)) {
    for (const Expr& arg : node.args()) {
      if (!used.insert(arg).second && worth_naming(arg)) shared_.emplace(arg, "");
    }
  }
  return print(e, 0);
}

std::string ExprPrinter::print(const Exprs& list) {
  return cat("[", join(list, ", ", [&](const Expr& e) { return print(e); }), "]");
}

std::string ExprPrinter::declare(const Expr& variable) {
  std::string text = cat(name(variable), ": ", variable.type());
  if (variable.kind() == Kind::Buffer) return text + "[]";
  if (variable.type() != DType::Index || variable->range == Interval{}) return text;
  const auto [lo, hi] = variable->range;
  return cat(text, " in ", lo, "..", hi == Interval::kMax ? "inf" : cat(hi));
}

std::string ExprPrinter::print(const Expr& e, int precedence) {
  if (!shared_.contains(e)) return print_node(e, precedence);
  if (!shared_.at(e).empty()) return shared_.at(e);
  const std::string definition = print_node(e, 0);
  shared_.at(e) = cat("$", shared_count_++);
  return cat("(", shared_.at(e), " = ", definition, ")");
}

std::string ExprPrinter::print_node(const Expr& e, int precedence) {
  const auto each = [&](const Expr& arg) { return print(arg, 0); };
  switch (e.kind()) {
    case Kind::Const: return print_constant(e);
    case Kind::Var:
    case Kind::Buffer: return name(e);
    case Kind::Load: {
      const std::string memory = name(e.arg(0));
      return cat(memory, "[", join(part(e.args(), 1), ", ", each), "]");
    }
    case Kind::Reduce: {
      const std::string counters = join(counters_of(e), ", ", [&](const Expr& k) {
        const std::string counted = name(k);
        return cat(counted, " < ", each(k.extent()));
      });
      return cat(spelling(combiner_of(e)), "(", counters, ": ", each(e.arg(0)), ")");
    }
    case Kind::Call: return print_call(e->name, e.args());
    case Kind::Cast: return print_call(short_name(e.type()), e.args());
    case Kind::Bitcast: return cat("bitcast(", e.type(), ", ", each(e.arg(0)), ")");
    case Kind::Word: return cat("word(", e.type(), ", ", each(e.arg(0)), ")");
    case Kind::Dot: {
      const DotTypes types = types_of_dot(e);
      return cat(kDotNames.at(static_cast<size_t>(types.form)), "(", types.left, ", ", types.right,
                 ", ", join(e.args(), ", ", each), ")");
    }
    default: break;
  }
  const Syntax& syntax = syntax_of(e.kind());
  if (e.type() == DType::Index) {
    if (e.kind() == Kind::Add || e.kind() == Kind::Mul) return print_polynomial(e, precedence);
    if (e.kind() == Kind::Min || e.kind() == Kind::Max) {
      std::vector<std::string> sides = mapped(e.args(), each);
      if (std::ranges::none_of(sides, has_name)) std::ranges::sort(sides);
      return cat(syntax.spelling, "(", join(sides), ")");
    }
  }
  if (syntax.precedence == 0) return print_call(syntax.spelling, e.args());
  const std::string left = print(e.arg(0), syntax.precedence);
  const std::string right = print(e.arg(1), syntax.precedence + 1);
  return parenthesised(cat(left, " ", syntax.spelling, " ", right), syntax.precedence < precedence);
}

std::string ExprPrinter::print_polynomial(const Expr& e, int precedence) {
  const Polynomial polynomial(e);
  std::vector<std::tuple<bool, bool, std::string, int64_t>> terms;  // In the order of printing.
  for (const auto& [atoms, coefficient] : polynomial.terms()) {
    const int binding = atoms.size() == 1 && coefficient == 1 ? kProduct : kTightest;
    auto factors = mapped(atoms, [&](const Expr& atom) { return print(atom, binding); });
    if (std::ranges::none_of(factors, has_name)) std::ranges::sort(factors);
    terms.emplace_back(atoms.empty(), coefficient < 0, join(factors, " * "), coefficient);
  }
  if (std::ranges::none_of(terms, [](const auto& term) { return has_name(std::get<2>(term)); })) {
    std::ranges::sort(terms);
  }
  std::string text;
  for (const auto& [constant, negative, factors, coefficient] : terms) {
    const std::string digits = cat(coefficient).substr(negative ? 1 : 0);
    if (!text.empty()) {
      text += negative ? " - " : " + ";
    } else if (negative) {
      text += "-";
    }
    if (constant || digits != "1") text += constant ? digits : digits + " * ";
    text += factors;
  }
  return parenthesised(text, (terms.size() > 1 ? kSum : kProduct) < precedence);
}

std::string ExprPrinter::print_call(std::string_view function, const Exprs& args) {
  return cat(function, "(", join(args, ", ", [&](const Expr& arg) { return print(arg, 0); }), ")");
}

std::string ExprPrinter::name(const Expr& e) {
  if (placeholder_position(e)) return e->name;
  const auto [entry, is_new] = names_.try_emplace(e->value);
  if (is_new) entry->second = unique(uses_labels_ && !e->label.empty() ? e->label : e->name);
  return entry->second;
}

std::string ExprPrinter::unique(const std::string& wanted) {
  std::string chosen = wanted;
  for (int suffix = 1; !taken_.insert(chosen).second; ++suffix) chosen = cat(wanted, "_", suffix);
  return chosen;
}

std::ostream& operator<<(std::ostream& out, const Expr& e) {
  return out << ExprPrinter(/*uses_labels=*/true).print(e);
}

}  // namespace flambeau
