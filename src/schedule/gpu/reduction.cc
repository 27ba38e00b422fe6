#include "schedule/gpu/reduction.h"

#include <cmath>

#include "expr/traverse.h"
#include "loops/reduction.h"
#include "schedule/axes.h"

namespace flambeau::gpu {
namespace {

/// The terms of a reduction as a flat sequence, ordered so that consecutive terms are close in
/// memory.
class Terms {
 public:
  Terms(const Expr& term, Exprs counters) {
    const auto scattered = [&](const Expr& k) { return scattered_loads(term, k); };
    const auto cheapest = std::ranges::min_element(counters, {}, scattered);
    if (scattered(*cheapest) < scattered(counters.back())) {
      std::rotate(cheapest, cheapest + 1, counters.end());
    }
    axes_ = split_and_coalesce({counters, {term}});
  }

  Expr count() const {
    return element_count(mapped(axes_.extents(), [](const Expr& n) { return max(n, 0); }));
  }
  Expr operator[](const Expr& position) const {
    return axes_.at(unflatten(position, axes_.extents()))[0];
  }

 private:
  Axes axes_;
};

bool can_reduce_together(const Writer& w, const Expr& reduction) {
  return w.can_evaluate(reduction) &&
         std::ranges::all_of(counters_of(reduction),
                             [&](const Expr& k) { return w.can_evaluate(k.extent()); });
}

DType accumulator_for(const ThreadGroup& group, const Expr& reduction, const Terms& terms) {
  return accumulator_type(reduction, ceil_div(terms.count(), group.lanes()));
}

Expr block_reduce(ThreadGroup& group, const Expr& reduction) {
  Writer& w = group.writer();
  const Combiner combiner = combiner_of(reduction);
  const Terms terms(reduction.arg(0), counters_of(reduction));
  const Expr total = w.cell("total", identity(combiner, accumulator_for(group, reduction, terms)));
  group.stride_loop(terms.count(), group.neighbours_for(reduction, terms.count()),
                    [&](const Expr& position) {
                      const Expr term = lower_reductions(w, terms[position], Reductions::Serial);
                      w.store(total, combine(combiner, total, cast(total.type(), term)));
                    });
  return cast(reduction.type(), group.combine_all(combiner, total));
}

/// `squares` is the sum of (x - centre)^2, where the centre follows from `sum`, the sum of x.
struct Moments {
  Expr squares, sum, x, centre;
};

std::optional<Moments> match_moments(const Expr& squares) {
  const auto is_sum = [](const Expr& e) { return combiner_of(e) == Combiner::Sum; };
  const Expr& body = squares.arg(0);
  if (!is_sum(squares) || !is_float(body.type()) || body.kind() != Kind::Mul ||
      body.arg(0) != body.arg(1) || body.arg(0).kind() != Kind::Sub) {
    return std::nullopt;
  }
  const Expr &x = body.arg(0).arg(0), &centre = body.arg(0).arg(1);
  const Exprs inner = nodes_of(body, Kind::Reduce), counters = counters_of(squares);
  const auto moves_centre = [&](const Expr& k) { return depends_on(centre, k); };
  if (inner.size() != 1 || !is_sum(inner[0]) || std::ranges::any_of(counters, moves_centre) ||
      extents_of(counters_of(inner[0])) != extents_of(counters) ||
      substitute(inner[0].arg(0), counters_of(inner[0]), counters) != cast(inner[0].type(), x)) {
    return std::nullopt;
  }
  return Moments{squares, inner[0], x, centre};
}

// Computes both sums in one pass over memory. Each lane sums its terms' differences from its first
// term, and their squares, which avoids the cancellation of E[x^2] - E[x]^2. Once the centre is
// known, each lane shifts its sums to be relative to the centre.
ExprMap block_moments(ThreadGroup& group, const Moments& moments) {
  Writer& w = group.writer();
  const Terms x(moments.x, counters_of(moments.squares));
  const DType type = accumulator_for(group, moments.squares, x);
  const int64_t neighbours = group.neighbours_for(moments.x, x.count());
  const Expr zero = cast(type, 0), start = group.lane() * neighbours, has_terms = start < x.count();
  const Expr pivot = w.let("pivot", guard(has_terms, cast(type, x[start]), zero));
  const Expr sum = w.cell("sum", cast(accumulator_for(group, moments.sum, x), 0));
  const Expr first = w.cell("first", zero), second = w.cell("second", zero);
  group.stride_loop(x.count(), neighbours, [&](const Expr& position) {
    const Expr term = w.let("term", cast(type, x[position])), distance = term - pivot;
    w.store(sum, sum + cast(sum.type(), term));
    w.store(first, first + distance);
    w.store(second, fma(distance, distance, second));
  });
  const Expr total = cast(moments.sum.type(), group.combine_all(Combiner::Sum, sum));
  const Expr shift = pivot - cast(type, substitute(moments.centre, {{moments.sum, total}}));
  const Expr moved =
      second + shift * (first * 2 + cast(type, group.share_of(x.count(), neighbours)) * shift);
  const Expr squares =
      group.combine_all(Combiner::Sum, select(has_terms && ne(second, INFINITY), moved, second));
  return {{moments.sum, total}, {moments.squares, cast(moments.squares.type(), squares)}};
}

}  // namespace

Expr reduce_together(ThreadGroup& group, const Expr& e) {
  Writer& w = group.writer();
  if (group.lanes() == 1) return lower_reductions(w, e, Reductions::Serial);
  for (const Expr& reduction : nodes_of(e, Kind::Reduce)) {
    if (!can_reduce_together(w, reduction)) continue;
    if (const std::optional<Moments> moments = match_moments(reduction)) {
      return reduce_together(group, substitute(e, block_moments(group, *moments)));
    }
  }
  return rewrite(e, [&](const Expr& node) {
    if (node.kind() != Kind::Reduce) return node;
    return can_reduce_together(w, node) ? block_reduce(group, node)
                                        : lower_reductions(w, node, Reductions::Serial);
  });
}

}  // namespace flambeau::gpu
