// On a GPU one block takes a row, so a few long rows would leave most of it idle. They are cut into
// pieces, and a second kernel joins the results of those.
#include "expr/traverse.h"
#include "graph/builder.h"
#include "graph/formulas.h"
#include "loops/views.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

constexpr int64_t kPiece = 4096, kLongRow = 4 * kPiece, kFewRows = 64;

bool are_few_and_long(const Shape& rows, const Expr& length) {
  return guess(element_count(rows)) <= kFewRows && !proved(length < kLongRow);
}

/// `reduction` is a part of a formula of this shape.
std::optional<Expr> split_reduction(Builder& b, const Shape& shape, const Expr& reduction) {
  const Index own = coordinates(shape);
  const Exprs counters = part(reduction.args(), 1);
  const Shape extents = extents_of(counters);
  const auto is_inner = [&](const Expr& v) { return v.is_counter() && !contains(own, v); };
  const auto varies = [](const Expr& e) { return e.is_counter() || e.kind() == Kind::Load; };
  const Shape rows = mapped(own, [&](const Expr& i) {
    return i.is_counter() && depends_on(reduction, i) ? i.extent() : 1;
  });
  const Expr length = element_count(mapped(extents, [](const Expr& n) { return max(n, 0); }));
  if (std::ranges::any_of(free_variables(reduction), is_inner) ||
      std::ranges::any_of(nodes_of(length), varies) || !are_few_and_long(rows, length)) {
    return std::nullopt;
  }
  const Combiner combiner = combiner_of(reduction);
  const Value pieces =
      b.emit(compute(joined(rows, {ceil_div(length, kPiece)}), [&](const Index& i) {
        const Expr first = i.back() * kPiece;
        return reduce_over(combiner, {min(length - first, kPiece)}, [&](const Index& k) {
          return substitute(reduction.arg(0), counters, unflatten(first + k[0], extents));
        });
      }));
  return b.emit(reduce(combiner, pieces, {std::ssize(rows)})).element();
}

Value split_scan(Builder& b, const Scan& scan, const Tensor& x) {
  const int64_t axis = scan.axis;
  const Expr neutral = identity(scan.combiner, x.dtype());
  const Shape cut = inserted(with(x.shape(), axis, kPiece), axis, ceil_div(x.size(axis), kPiece));
  const Tensor pieces = compute(cut, [&](const Index& i) {
    return read_or(x, with(without(i, axis), axis, i[axis] * kPiece + i[axis + 1]), neutral);
  });
  const Value within = b.emit(Scan{scan.combiner, axis + 1}, {pieces});
  const Value through = b.emit(scan, {pick(within, axis + 1, kPiece - 1)});
  return b.emit(compute(x.shape(), [&](const Index& i) {
    const Expr piece = i[axis] / kPiece;
    return combine(scan.combiner, read_or(through, with(i, axis, piece - 1), neutral),
                   within(inserted(with(i, axis, i[axis] % kPiece), axis, piece)));
  }));
}

}  // namespace

Module split_reductions(Module module) {
  module.main = rewrite(module.main, [](Builder& b, const Node& node) -> std::optional<Values> {
    if (const auto* scan = node.as<Scan>()) {
      const Value& x = node.inputs[0];
      if (!are_few_and_long(without(x.shape(), scan->axis), x.size(scan->axis))) {
        return std::nullopt;
      }
      return Values{split_scan(b, *scan, x)};
    }
    if (is_tiled(node.op) || !has_formula(node.op)) return std::nullopt;
    const Tensor formula = formula_of(node);
    const Expr element = rewrite(formula.element(), [&](const Expr& e) {
      return e.kind() == Kind::Reduce ? split_reduction(b, formula.shape(), e).value_or(e) : e;
    });
    if (element == formula.element()) return std::nullopt;
    return Values{b.emit(Tensor(formula.shape(), element))};
  });
  return module;
}

}  // namespace flambeau
