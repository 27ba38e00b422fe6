// Calls of the built-in functions of abi/builtins.h, from a graph.
#pragma once

#include "abi/builtins.h"
#include "graph/ir.h"

namespace flambeau {

/// The caller makes each Output, as a new value of the type that it will have.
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

/// `sizes` are the symbols in the results' shapes that a function which lends gives values to.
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
