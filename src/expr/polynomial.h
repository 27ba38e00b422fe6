// The normal form of index arithmetic.
#pragma once

#include <map>

#include "expr/expr.h"

namespace flambeau {

/// A sum of products of atoms: variables, and whatever is not a sum or a product.
class Polynomial {
 public:
  /// Sorted atoms. Empty for the constant term.
  using Monomial = Exprs;
  struct MonomialOrder {
    bool operator()(const Monomial& a, const Monomial& b) const;
  };
  using Terms = std::map<Monomial, int64_t, MonomialOrder>;

  Polynomial() = default;
  explicit Polynomial(const Expr& e);
  Polynomial(const Monomial& atoms, int64_t coefficient) { add(atoms, coefficient); }

  const Terms& terms() const { return terms_; }
  bool is_zero() const { return terms_.empty(); }
  Interval range() const;
  Expr expr() const;

  Polynomial operator+(const Polynomial& other) const;
  Polynomial operator-(const Polynomial& other) const;
  Polynomial operator*(const Polynomial& other) const;
  Polynomial operator+(int64_t constant) const { return *this + Polynomial({}, constant); }

  /// Whether each term of `other` appears here with the same coefficient.
  bool includes(const Polynomial& other) const;

  /// Returns {quotient, rest}, with `*this == quotient * divisor + rest`. A term that the divisor
  /// does not divide exactly goes into the rest unchanged.
  std::pair<Polynomial, Polynomial> split(const Polynomial& divisor) const;

 private:
  void add(const Monomial& atoms, int64_t coefficient);

  Terms terms_;
};

/// By how much `index` grows when `var` grows by one, if that does not depend on `var`.
std::optional<Expr> stride_along(const Expr& index, const Expr& var);

}  // namespace flambeau
