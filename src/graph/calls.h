// Calls of the built-in functions of abi/builtins.h, from a graph.
#pragma once

#include "abi/builtins.h"
#include "graph/ir.h"

namespace flambeau {

/// The operand types of a built-in call in a graph. The caller creates each Output, as a new Value
/// of the result's type.
struct InGraph {
  using Input = Value;
  using Output = Value;
  using Number = Expr;
  using Text = std::string;
};

/// Gathers the operands that a built-in function declares.
class CallMaker {
 public:
  explicit CallMaker(const builtin::Traits& traits);

  void input(const Value& value, const std::string& object = {});
  void inputs(const Values& values);
  void output(const Value& value, const std::string& object = {});
  void number(const Expr& number) { call_.numbers.push_back(number); }
  void text(const std::string& text) { call_.text = text; }

  Node finish(Exprs sizes) &&;

 private:
  Call call_;
  Values inputs_, outputs_;
  std::vector<std::string> output_objects_;
};

/// For a function with `returns_borrowed`, `sizes` are the symbols in its results' shapes that the
/// call defines.
template <template <class> class Builtin>
Node call_node(Builtin<InGraph> function, Exprs sizes = {}) {
  CallMaker maker(function.kTraits);
  function.declare(maker);
  return std::move(maker).finish(std::move(sizes));
}

template <template <class> class Builtin>
bool is_call_of(const Node& node) {
  return node.is<Call>() && node.as<Call>()->function == Builtin<InGraph>::kTraits.name;
}

/// Whether the node, or any inside it, draws random numbers.
bool draws_numbers(const Node& node);

}  // namespace flambeau
