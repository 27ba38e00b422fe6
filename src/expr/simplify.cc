#include "expr/simplify.h"

#include <iterator>
#include <numeric>

#include "base/arithmetic.h"
#include "base/containers.h"
#include "expr/prover.h"

namespace flambeau {
namespace {

bool at_most(const Expr& a, const Expr& b) {
  if (a->range.hi <= b->range.lo && a->range.hi != Interval::kMax &&
      b->range.lo != Interval::kMin) {
    return true;
  }
  if (a.is(Interval::kMin) || b.is(Interval::kMax)) return true;
  if (b.is(Interval::kMin) || a.is(Interval::kMax)) return false;
  return prove_nonnegative(Polynomial(b) - Polynomial(a));
}

bool less(const Expr& a, const Expr& b) {
  if (a.is(Interval::kMin) || a.is(Interval::kMax) || b.is(Interval::kMin)) return false;
  return prove_nonnegative(Polynomial(b) - Polynomial(a) + -1);
}

bool is_below(const Polynomial& x, const Polynomial& n) {
  return prove_nonnegative(x) && prove_nonnegative(n - x + -1);
}

Expr plain(Kind kind, const Expr& a, const Expr& b) {
  return Expr(ExprNode{.kind = kind, .args = {a, b}});
}

/// `(x / n) * n + x % n` becomes `x`, under any common factor. This is what makes a reshape of
/// contiguous memory free.
Polynomial rejoin_quotients(const Polynomial& sum) {
  if (sum.terms().size() < 2) return sum;
  for (const auto& [atoms, coefficient] : sum.terms()) {
    for (const Expr& atom : atoms) {
      if (atom.kind() != Kind::Mod) continue;
      const Expr &x = atom.arg(0), &n = atom.arg(1);
      const Polynomial factor = sum.split(Polynomial(atom)).first;
      const Polynomial whole = factor * Polynomial(n) * Polynomial(x / n);
      if (!sum.includes(whole)) continue;
      return rejoin_quotients(sum - whole + factor * (Polynomial(x) - Polynomial(atom)));
    }
  }
  return sum;
}

struct Division {
  Expr quotient, remainder;
};

/// The factors above one that a divisor of one term shares with each term of `x`.
std::vector<Polynomial> shared_factors(const Polynomial& x, const Polynomial& n) {
  std::vector<Polynomial> factors;
  if (n.terms().size() != 1) return factors;
  const auto& [divisor_atoms, divisor] = *n.terms().begin();
  for (const auto& [atoms, coefficient] : x.terms()) {
    if (coefficient == Interval::kMin) continue;
    Exprs common;
    std::ranges::set_intersection(atoms, divisor_atoms, std::back_inserter(common), ExprOrder());
    const Polynomial factor(common, std::gcd(coefficient, divisor));
    if (factor.range().lo >= 0 && factor.range().hi > 1) factors.push_back(factor);
  }
  return factors;
}

/// `x / n` and `x % n`, for an `n` that is not negative.
Division divide(const Expr& dividend, const Expr& divisor) {
  const Polynomial n(divisor);
  // (q * n + x) / n = q + x / n
  auto [whole, x] = Polynomial(dividend).split(n);
  if (const auto size = divisor.as_int(); size && x.terms().contains({})) {
    const Polynomial carried({}, floor_div(x.terms().at({}), *size));
    whole = whole + carried;
    x = x - carried * n;
  }
  const auto result = [&, &whole = whole](const Expr& quotient, const Expr& remainder) {
    return Division{(whole + Polynomial(quotient)).expr(), remainder};
  };
  const Expr rest = x.expr();
  if (x.is_zero() || is_below(x, n)) return result(0, rest);
  // (g * a + b) / (g * m) = a / m, if 0 <= b < g
  for (const Polynomial& g : shared_factors(x, n)) {
    const auto [a, b] = x.split(g);
    if (!b.is_zero() && !is_below(b, g)) continue;
    const Division inner = divide(a.expr(), n.split(g).first.expr());
    return result(inner.quotient, (Polynomial(inner.remainder) * g + b).expr());
  }
  // (y % (k * n)) % n = y % n
  const bool nested = rest.kind() == Kind::Mod && Polynomial(rest.arg(1)).split(n).second.is_zero();
  const Expr remainder = nested ? rest.arg(0) % divisor : plain(Kind::Mod, rest, divisor);
  // (y / m + c) / n = (y + c * m) / (m * n)
  const bool has_offset =
      rest.kind() == Kind::Add && rest.args().size() == 2 && rest.arg(1).as_int();
  const Expr inner = has_offset ? rest.arg(0) : rest;
  if (inner.kind() == Kind::Div && inner.arg(1)->range.lo >= 0) {
    const Expr& m = inner.arg(1);
    return result((inner.arg(0) + (rest - inner) * m) / (m * divisor), remainder);
  }
  return result(plain(Kind::Div, rest, divisor), remainder);
}

}  // namespace

std::optional<Expr> simplify_index(Kind kind, const Exprs& args) {
  const Expr &a = args.front(), &b = args.back();
  switch (kind) {
    case Kind::Neg: return 0 - a;
    case Kind::Abs: return max(a, 0 - a);
    case Kind::Add: return rejoin_quotients(Polynomial(a) + Polynomial(b)).expr();
    case Kind::Sub: return rejoin_quotients(Polynomial(a) - Polynomial(b)).expr();
    case Kind::Mul: return (Polynomial(a) * Polynomial(b)).expr();
    case Kind::Div:
    case Kind::Mod: {
      if (b.is(0)) return 0;
      if (!at_most(0, b)) return std::nullopt;
      const Division division = divide(a, b);
      return kind == Kind::Div ? division.quotient : division.remainder;
    }
    case Kind::Min:
    case Kind::Max:
      if (at_most(a, b)) return kind == Kind::Min ? a : b;
      if (at_most(b, a)) return kind == Kind::Min ? b : a;
      return ExprOrder()(a, b) ? plain(kind, a, b) : plain(kind, b, a);
    case Kind::Le:
      if (at_most(a, b)) return true;
      return less(b, a) ? std::optional<Expr>(false) : std::nullopt;
    case Kind::Lt:
      if (less(a, b)) return true;
      return at_most(b, a) ? std::optional<Expr>(false) : std::nullopt;
    case Kind::Eq:
      if (a == b || (at_most(a, b) && at_most(b, a))) return true;
      return less(a, b) || less(b, a) ? std::optional<Expr>(false) : std::nullopt;
    default: return std::nullopt;
  }
}

}  // namespace flambeau
