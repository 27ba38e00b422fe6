// The prover removes one atom at a time, putting in its place the bound that makes the polynomial
// smallest, until constant ranges settle the question.
#include "expr/prover.h"

#include "base/error.h"
#include "expr/traverse.h"

namespace flambeau {
namespace {

constexpr int kStepsForOneProof = 48;

/// The atom to eliminate next, whose bounds may mention the others: the one with the most recently
/// created variable, and among those the outermost.
std::optional<Expr> next_atom(const Polynomial& p) {
  std::optional<Expr> best;
  for (const auto& [atoms, coefficient] : p.terms()) {
    for (const Expr& atom : atoms) {
      if (!best || atom->newest > (*best)->newest ||
          (atom->newest == (*best)->newest && !depends_on(*best, atom) &&
           (depends_on(atom, *best) || (*best).kind() == Kind::Var))) {
        best = atom;
      }
    }
  }
  return best;
}

class Prover {
 public:
  bool nonnegative(const Polynomial& p) {
    const Interval range = p.range();
    if (range.lo >= 0) return true;
    const std::optional<Expr> atom = next_atom(p);
    if (range.hi < 0 || !atom || ++steps_ > kStepsForOneProof) return false;
    const auto [slope, rest] = p.split(Polynomial(*atom));
    return eliminate(*atom, slope, rest);
  }

 private:
  /// Proves `slope * atom + rest >= 0`.
  bool eliminate(const Expr& atom, const Polynomial& slope, const Polynomial& rest) {
    const auto holds_at = [&](const Expr& value) {
      return nonnegative(slope * Polynomial(value) + rest);
    };
    const bool rising = slope.range().lo >= 0, falling = slope.range().hi <= 0;
    switch (atom.kind()) {
      case Kind::Min:
      case Kind::Max:
        if (atom.kind() == Kind::Min ? falling : rising) {
          return holds_at(atom.arg(0)) || holds_at(atom.arg(1));
        }
        return holds_at(atom.arg(0)) && holds_at(atom.arg(1));
      case Kind::Select: return holds_at(atom.arg(1)) && holds_at(atom.arg(2));
      case Kind::Div:
        if ((rising || falling) && quotient_bound(atom, slope, rest, rising)) return true;
        break;
      case Kind::Mod:
        if (falling && atom.arg(1)->range.lo >= 0 && holds_at(atom.arg(1) - 1)) return true;
        break;
      case Kind::Var:
        if (falling && atom.is_counter()) return holds_at(atom.extent() - 1);
        break;
      default: break;
    }
    if (rising && atom->range.lo != Interval::kMin) return holds_at(atom->range.lo);
    return falling && atom->range.hi != Interval::kMax && holds_at(atom->range.hi);
  }

  /// Uses `x - n < n * (x / n) <= x`, with both sides multiplied by n.
  bool quotient_bound(const Expr& quotient, const Polynomial& slope, const Polynomial& rest,
                      bool rising) {
    if (quotient.arg(1)->range.lo < 0) return false;
    const Polynomial x(quotient.arg(0)), n(quotient.arg(1));
    const Polynomial bound = rising ? x - n + 1 : x;
    const auto [times, left_over] = slope.split(n);
    if (left_over.is_zero()) return nonnegative(times * bound + rest);
    return nonnegative(slope * bound + rest * n + n +
                       -1);  // A multiple of n above -n is not below 0.
  }

  int steps_ = 0;
};

}  // namespace

bool prove_nonnegative(const Polynomial& p) {
  try {
    return Prover().nonnegative(p);
  } catch (const Error&) {
    return false;  // A bound overflowed.
  }
}

}  // namespace flambeau
