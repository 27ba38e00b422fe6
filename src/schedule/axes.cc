#include "schedule/axes.h"

#include "expr/polynomial.h"
#include "expr/traverse.h"

namespace flambeau {
namespace {

constexpr size_t kMostCounters = 12;

std::optional<Expr> exact_quotient(const Expr& a, const Expr& b) {
  const auto [quotient, rest] = Polynomial(a).split(Polynomial(b));
  return rest.is_zero() ? std::optional(quotient.expr()) : std::nullopt;
}

/// The divisions of an index that involve `k`.
Exprs divisions_of(const Exprs& exprs, const Expr& k) {
  Exprs divisions;
  for (const Expr& root : exprs) {
    for (const Expr& e : nodes_of(root)) {
      const bool divides =
          e.type() == DType::Index && (e.kind() == Kind::Div || e.kind() == Kind::Mod);
      if (divides && depends_on(e.arg(0), k)) divisions.push_back(e);
    }
  }
  return divisions;
}

bool split(Axes& axes, int64_t position) {
  const Expr k = axes.counters[position];
  for (const Expr& division : divisions_of(axes.exprs, k)) {
    const std::optional<Expr> stride = stride_along(division.arg(0), k);
    const std::optional<Expr> period =
        stride ? exact_quotient(division.arg(1), *stride) : std::nullopt;
    if (!period || period->is(1) || !proved(*period >= 0)) continue;
    const std::optional<Expr> periods = exact_quotient(k.extent(), *period);
    if (!periods || periods->is(1)) continue;
    const Expr outer = counter("i", *periods), inner = counter("i", *period);
    axes.exprs = Axes{{k}, axes.exprs}.at({outer * *period + inner});
    axes.counters = inserted(with(axes.counters, position, inner), position, outer);
    return true;
  }
  return false;
}

bool merge(Axes& axes, int64_t position) {
  const Expr outer = axes.counters[position], inner = axes.counters[position + 1];
  const Expr both = counter("i", outer.extent() * inner.extent());
  Exprs merged =
      Axes{{outer, inner}, axes.exprs}.at({both / inner.extent(), both % inner.extent()});
  if (!divisions_of(merged, both).empty()) return false;
  axes = {without(with(axes.counters, position, both), position + 1), std::move(merged)};
  return true;
}

}  // namespace

Exprs Axes::at(const Index& index) const {
  return mapped(exprs, [&](const Expr& e) { return substitute(e, counters, index); });
}

Axes Axes::with_last_two_merged() const {
  const Exprs two = part(counters, std::ssize(counters) - 2);
  const Expr both = counter("i", element_count(extents_of(two)));
  return {joined(part(counters, 0, std::ssize(counters) - 2), {both}),
          Axes{two, exprs}.at(unflatten(both, extents_of(two)))};
}

Axes split_and_coalesce(Axes axes) {
  for (int64_t i = 0; i < std::ssize(axes.counters) && axes.counters.size() < kMostCounters;) {
    i = split(axes, i) ? 0 : i + 1;
  }
  for (int64_t i = std::ssize(axes.counters) - 2; i >= 0; --i) merge(axes, i);
  return axes;
}

}  // namespace flambeau
