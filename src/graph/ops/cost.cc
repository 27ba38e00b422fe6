#include "graph/ops/cost.h"

#include "expr/traverse.h"

namespace flambeau {

Cost cost_of(const Expr& operations, const Tensors& in) {
  return {operations, mapped(in, [](const Tensor& x) { return element_count(x.shape()); })};
}

Expr operations_in(const Tensor& formula) {
  constexpr std::array kFree{Kind::Load, Kind::Buffer, Kind::Cast, Kind::Guard};
  Expr total = 0;
  for (const Expr& e : nodes_of(formula.element())) {
    if (!is_float(e.type()) || e.args().empty() || contains(kFree, e.kind())) continue;
    const Expr count = evaluations(e.kind() == Kind::Reduce ? e.arg(0) : e);
    total = total + count * (e.kind() == Kind::Fma ? 2 : 1);
  }
  return total;
}

Expr evaluations(const Expr& e) {
  Expr count = 1;
  for (const Expr& k : free_variables(e)) {
    if (!k.is_counter()) continue;
    const bool varies = std::ranges::any_of(nodes_of(k.extent()), [](const Expr& part) {
      return part.is_counter() || part.kind() == Kind::Load;
    });
    count = count * (varies ? std::max<int64_t>(guess(k.extent(), 1), 1) : k.extent());
  }
  return count;
}

}  // namespace flambeau
