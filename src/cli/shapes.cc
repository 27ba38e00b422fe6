#include "cli/shapes.h"

#include "expr/parse.h"
#include "expr/polynomial.h"
#include "expr/traverse.h"

namespace flambeau {
namespace {

using Equations = std::vector<std::pair<Expr, int64_t>>;

/// Gives a value to each symbol that is the only unknown of a linear size.
void solve(const Equations& equations, ExprMap& values) {
  for (size_t round = 0; round < equations.size(); ++round) {
    for (const auto& [size, actual] : equations) {
      const Expr rest = substitute(size, values);
      const Exprs unknown = free_variables(rest);
      const auto factor = unknown.size() == 1 ? stride_along(rest, unknown[0]) : std::nullopt;
      if (factor) values.emplace(unknown[0], (actual - substitute(rest, unknown, {0})) / *factor);
    }
  }
}

}  // namespace

std::vector<Ints> shapes_of_inputs(const stored::FunctionT& function, const Shapes& known) {
  const Exprs symbols = mapped(function.symbols, [](const auto& s) { return symbol(s->name); });
  const std::vector<Exprs> sizes = mapped(function.inputs, [&](const auto& port) {
    if (symbols.empty()) return Exprs();  // Nothing is dynamic, or the file is too old to say.
    Lexer lexer(port->shape);
    ExprParser parser(lexer);
    for (const Expr& each : symbols) parser.bind(each->name, each);
    return parser.list();
  });
  Equations given, examples;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const stored::PortT& port = *function.inputs[i];
    const bool is_given = known.contains(port.name);
    const Ints& shape = is_given ? known.at(port.name) : port.example;
    for (size_t axis = 0; axis < std::min(shape.size(), sizes[i].size()); ++axis) {
      (is_given ? given : examples).emplace_back(sizes[i][axis], shape[axis]);
    }
  }
  ExprMap values;
  solve(given, values);
  for (const auto& example : examples) solve(joined(given, {example}), values);
  return mapped(sequence(0, std::ssize(sizes)), [&](int64_t i) {
    const stored::PortT& port = *function.inputs[i];
    if (known.contains(port.name)) return known.at(port.name);
    Ints shape = port.example;
    for (size_t axis = 0; axis < std::min(shape.size(), sizes[i].size()); ++axis) {
      shape[axis] = substitute(sizes[i][axis], values).as_int().value_or(shape[axis]);
    }
    return shape;
  });
}

}  // namespace flambeau
