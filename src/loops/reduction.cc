#include "loops/reduction.h"

#include <bit>

#include "expr/polynomial.h"
#include "expr/traverse.h"

namespace flambeau {
namespace {

/// The number of partial sums in a vectorised reduction. It is the same on every processor, so that
/// the order of a sum depends only on its length.
constexpr int64_t kLanes = 32;

class ReductionWriter {
 public:
  ReductionWriter(Writer& w, const Expr& reduction, Reductions style)
      : w_(w), style_(style), combiner_(combiner_of(reduction)), reduction_(reduction) {}

  Expr write() {
    Exprs counters = counters_of(reduction_);
    const Expr& body = reduction_.arg(0);
    const std::optional<Expr> along = lane_counter(counters);
    if (!along) {
      const Expr total = w_.cell("total", start(counters, 1));
      nest(counters, body, [&](const Expr& term) { accumulate(total, term); });
      return result(total);
    }
    std::erase(counters, *along);
    const Expr length = max(along->extent(), 0);
    const int64_t lanes =
        std::min<int64_t>(kLanes, std::bit_ceil<uint64_t>(length.as_int().value_or(kLanes)));
    const Expr zero = start(counters, ceil_div(length, lanes));
    const Array totals = w_.allocate("totals", zero.type(), lanes);
    w_.vector(lanes, lanes, [&](const Expr& lane) { w_.store(totals[lane], zero); });
    nest(counters, body, [&](const Expr& term) {
      w_.vector_loop(length, lanes, [&](const Expr& k) {
        accumulate(totals[k % lanes],
                   lower_reductions(w_, substitute(term, {{*along, k}}), style_));
      });
    });
    for (int64_t half = lanes / 2; half > 0; half /= 2) {
      w_.vector(half, half,
                [&](const Expr& lane) { accumulate(totals[lane], totals[lane + half]); });
    }
    return result(totals[0]);
  }

 private:
  /// The counter to vectorise over: the one with the fewest scattered loads, and the last on a tie.
  std::optional<Expr> lane_counter(const Exprs& counters) const {
    if (style_ == Reductions::Serial || w_.in_vector()) return std::nullopt;
    const Expr& body = reduction_.arg(0);
    std::optional<Expr> best;
    for (const Expr& k : counters) {
      const auto sets_extent = [&](const Expr& other) { return depends_on(other.extent(), k); };
      if (proved(k.extent() < 4) || !can_vectorise(body, k) || !w_.can_evaluate(k.extent()) ||
          std::ranges::any_of(counters, sets_extent)) {
        continue;
      }
      if (!best || scattered_loads(body, k) <= scattered_loads(body, *best)) best = k;
    }
    return best;
  }

  Expr start(const Exprs& counters, const Expr& steps) const {
    return identity(combiner_,
                    accumulator_type(reduction_, steps * element_count(extents_of(counters))));
  }

  void nest(const Exprs& counters, const Expr& term, const Writer::LoopBody& innermost) {
    if (counters.empty()) return innermost(term);
    w_.loop("k", counters[0].extent(), [&](const Expr& k) {
      const auto here = [&](const Expr& e) { return substitute(e, {{counters[0], k}}); };
      nest(mapped(part(counters, 1), here), lower_reductions(w_, here(term), style_), innermost);
    });
  }

  void accumulate(const Expr& total, const Expr& term) {
    w_.store(total, combine(combiner_, total, cast(total.type(), term)));
  }

  Expr result(const Expr& total) { return w_.let("reduced", cast(reduction_.type(), total)); }

  Writer& w_;
  Reductions style_;
  Combiner combiner_;
  Expr reduction_;
};

}  // namespace

Expr lower_reductions(Writer& w, const Expr& e, Reductions style) {
  if (nodes_of(e, Kind::Reduce).empty()) return e;
  return rewrite(e, [&](const Expr& node) {
    const bool ready = node.kind() == Kind::Reduce && w.can_evaluate(node);
    return ready ? ReductionWriter(w, node, style).write() : node;
  });
}

DType accumulator_type(const Expr& reduction, const Expr& chain) {
  return combiner_of(reduction) == Combiner::Sum ? sum_type(reduction.type(), chain)
                                                 : reduction.type();
}

DType sum_type(DType terms, const Expr& chain) {
  return terms == DType::F32 && !proved(chain <= kLongestSingleChain) ? DType::F64 : terms;
}

bool can_vectorise(const Expr& e, const Expr& lane) {
  return std::ranges::none_of(nodes_of(e, Kind::Var), [&](const Expr& v) {
    // An extent that holds a reduction is not known to be the same in every lane.
    return v.is_counter() && (depends_on(v.extent(), lane) || !nodes_of(v, Kind::Reduce).empty());
  });
}

int64_t scattered_loads(const Expr& e, const Expr& var) {
  return std::ranges::count_if(nodes_of(e, Kind::Load), [&](const Expr& element) {
    const std::optional<Expr> stride = stride_along(element.arg(1), var);
    return !stride || !(stride->is(0) || stride->is(1));
  });
}

}  // namespace flambeau
