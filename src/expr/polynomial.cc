#include "expr/polynomial.h"

#include <algorithm>
#include <iterator>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/limits.h"
#include "expr/traverse.h"

namespace flambeau {
namespace {

void require_no_overflow(bool overflowed) { require(!overflowed, "a size overflows 64 bits"); }

/// One term divided by another, if nothing is left over.
std::optional<Polynomial> divide_term(const Polynomial::Terms::value_type& term,
                                      const Polynomial::Terms::value_type& divisor) {
  if (floor_mod(term.second, divisor.second) != 0) return std::nullopt;
  if (!std::ranges::includes(term.first, divisor.first, ExprOrder())) return std::nullopt;
  Exprs atoms;
  std::ranges::set_difference(term.first, divisor.first, std::back_inserter(atoms), ExprOrder());
  return Polynomial(atoms, floor_div(term.second, divisor.second));
}

Expr nary(Kind kind, Exprs args) {
  return args.size() == 1 ? args[0] : Expr(ExprNode{.kind = kind, .args = std::move(args)});
}

}  // namespace

// Terms of outer loops come first, so that partial sums can be hoisted; the constant comes last,
// where it folds into an address.
bool Polynomial::MonomialOrder::operator()(const Monomial& a, const Monomial& b) const {
  if (a.empty() || b.empty()) return !a.empty();
  return std::lexicographical_compare(a.rbegin(), a.rend(), b.rbegin(), b.rend(), ExprOrder());
}

Polynomial::Polynomial(const Expr& e) {
  for (const Expr& term : e.kind() == Kind::Add ? e.args() : Exprs{e}) {
    Monomial atoms = term.kind() == Kind::Mul ? term.args() : Exprs{term};
    const std::optional<int64_t> coefficient = atoms.back().as_int();
    if (coefficient) atoms.pop_back();
    add(atoms, coefficient.value_or(1));
  }
}

void Polynomial::add(const Monomial& atoms, int64_t coefficient) {
  kFactors.check(atoms.size());
  int64_t& total = terms_[atoms];
  kTerms.check(terms_.size());
  require_no_overflow(__builtin_add_overflow(total, coefficient, &total));
  if (total == 0) terms_.erase(atoms);
}

Interval Polynomial::range() const {
  Interval sum{0, 0};
  for (const auto& [atoms, coefficient] : terms_) {
    Interval product{coefficient, coefficient};
    for (const Expr& atom : atoms) product = product * atom->range;
    sum = sum + product;
  }
  return sum;
}

Expr Polynomial::expr() const {
  Exprs sum;
  for (const auto& [atoms, coefficient] : terms_) {
    Exprs product = atoms;
    if (coefficient != 1 || atoms.empty()) product.emplace_back(coefficient);
    sum.push_back(nary(Kind::Mul, std::move(product)));
  }
  return sum.empty() ? Expr(0) : nary(Kind::Add, std::move(sum));
}

Polynomial Polynomial::operator+(const Polynomial& other) const {
  Polynomial sum = *this;
  for (const auto& [atoms, coefficient] : other.terms_) sum.add(atoms, coefficient);
  return sum;
}

Polynomial Polynomial::operator-(const Polynomial& other) const {
  return *this + other * Polynomial({}, -1);
}

Polynomial Polynomial::operator*(const Polynomial& other) const {
  Polynomial product;
  for (const auto& [left, a] : terms_) {
    for (const auto& [right, b] : other.terms_) {
      Monomial atoms;
      std::ranges::merge(left, right, std::back_inserter(atoms), ExprOrder());
      int64_t coefficient = 0;
      require_no_overflow(__builtin_mul_overflow(a, b, &coefficient));
      product.add(atoms, coefficient);
    }
  }
  return product;
}

bool Polynomial::includes(const Polynomial& other) const {
  return std::ranges::all_of(other.terms_, [&](const auto& term) {
    const auto found = terms_.find(term.first);
    return found != terms_.end() && found->second == term.second;
  });
}

std::pair<Polynomial, Polynomial> Polynomial::split(const Polynomial& divisor) const {
  Polynomial quotient, rest = *this;
  if (divisor.is_zero()) return {quotient, rest};
  const auto leading = std::ranges::max_element(divisor.terms_, {},
                                                [](const auto& term) { return term.first.size(); });
  for (const auto& term : terms_) {
    const std::optional<Polynomial> factor = divide_term(term, *leading);
    if (!factor) continue;
    if (const Polynomial multiple = *factor * divisor; rest.includes(multiple)) {
      quotient = quotient + *factor;
      rest = rest - multiple;
    }
  }
  return {quotient, rest};
}

std::optional<Expr> stride_along(const Expr& index, const Expr& var) {
  const auto [stride, rest] = Polynomial(index).split(Polynomial(var));
  if (depends_on(stride.expr(), var) || depends_on(rest.expr(), var)) return std::nullopt;
  return stride.expr();
}

}  // namespace flambeau
