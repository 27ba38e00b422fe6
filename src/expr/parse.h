// Reads what ExprPrinter writes.
#pragma once

#include <map>

#include "expr/expr.h"
#include "io/lexer.h"

namespace flambeau {

class ExprParser {
 public:
  explicit ExprParser(Lexer& lexer) : lexer_(lexer) {}

  Expr expr() { return binary(1); }
  /// "[a, b]"
  Exprs list();
  DType dtype();
  Combiner combiner();

  /// Reads "n: index in 0..512 hint 128" or "x: f32[]", and binds the name.
  Expr declaration();
  /// Reads "k < extent", and binds the name.
  Expr counter_declaration();
  void bind(const std::string& name, const Expr& meaning) { scope_[name] = meaning; }

 private:
  Expr bind(const Expr& named);
  Expr binary(int precedence);
  Expr primary();
  Expr named(const std::string& name);
  Expr application(const std::string& function);
  Expr shared();

  Lexer& lexer_;
  std::map<std::string, Expr> scope_;
};

}  // namespace flambeau
