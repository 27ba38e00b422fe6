// The text form of expressions; see docs/ir.md.
#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>

#include "expr/expr.h"

namespace flambeau {

/// Prints expressions, giving each variable and buffer a unique name. The text does not depend on
/// the order in which variables were created.
class ExprPrinter {
 public:
  /// Messages for users show the labels of symbols. Text IR does not, so that a kernel's text,
  /// which identifies it, is the same however the program was exported.
  explicit ExprPrinter(bool uses_labels = false) : uses_labels_(uses_labels) {}

  std::string print(const Expr& e);
  /// "[a, b]"
  std::string print(const Exprs& list);
  /// "n: index in 0..512", "x: f32"
  std::string declare(const Expr& variable);

 private:
  std::string print(const Expr& e, int precedence);
  std::string print_node(const Expr& e, int precedence);
  std::string print_polynomial(const Expr& e, int precedence);
  std::string print_call(std::string_view function, const Exprs& args);
  std::string name(const Expr& e);
  std::string unique(const std::string& wanted);

  bool uses_labels_;
  std::unordered_map<int64_t, std::string> names_;
  std::unordered_set<std::string> taken_;
  /// The data nodes that the current expression uses more than once. Each gets a name when it is
  /// first printed.
  std::unordered_map<Expr, std::string> shared_;
  int shared_count_ = 0;
};

}  // namespace flambeau
