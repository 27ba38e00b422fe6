// What PyTorch's names for sizes stand for.
#pragma once

#include "frontend/pt2/program.h"

namespace flambeau {

class SymbolTable {
 public:
  /// For the size of an input: any name that is new becomes a symbol, with its recorded range,
  /// and its size in the example as a hint. Messages call it by the user's name for it, or else by
  /// `place`, such as "x_dim0".
  Expr declare(const pt2::Size& size, const pt2::Program& program, const std::string& place = {});
  /// Nullopt if the size mentions a name that is not yet bound.
  std::optional<Expr> find(const pt2::Size& size) const;
  std::optional<Expr> find(const std::string& name) const;
  /// If the size is a name that is not yet bound, binds it to `value`. A data-dependent size is
  /// defined by the first result that mentions it.
  void adopt(const pt2::Size& size, const Expr& value);

 private:
  std::map<std::string, Expr> meanings_;
};

}  // namespace flambeau
