// A GPU kernel takes a limited number of arguments. If a formula reads more tensors than that, as a
// long concatenation may, some of its subexpressions are stored first, each with the shape of the
// whole result.
#include "expr/traverse.h"
#include "graph/builder.h"
#include "graph/formulas.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

class OperandLimiter {
 public:
  OperandLimiter(Builder& b, Shape shape, int64_t most)
      : b_(b), shape_(std::move(shape)), most_(most) {}

  /// `e` is evaluated only where `reached` holds.
  Expr limit(const Expr& e, const Expr& reached) {
    if (operands_of(e) <= most_) return e;
    Exprs args = e.args();
    const auto where = [&](int64_t i) {
      return e.kind() != Kind::Guard || i == 0 ? reached : reached && (i == 1 ? args[0] : !args[0]);
    };
    Ints order = sequence(0, std::ssize(args));
    for (const int64_t i : order) args[i] = limit(args[i], where(i));
    std::ranges::sort(order, {}, [&](int64_t i) { return std::pair(-operands_of(args[i]), i); });
    for (const int64_t i : order) {
      if (operands_of(rebuild(e, args)) > most_) args[i] = stored(args[i], where(i));
    }
    return rebuild(e, args);
  }

 private:
  static int64_t operands_of(const Expr& e) { return std::ssize(nodes_of(e, Kind::Buffer)); }

  /// Stores `e` and returns a read of it. An expression that depends on a reduction's counter
  /// cannot be stored, and is returned unchanged.
  Expr stored(const Expr& e, const Expr& reached) {
    const Expr whole = e.type() == DType::Index ? cast(DType::I64, e) : e;
    const auto is_inner = [&](const Expr& v) {
      return v.is_counter() && !contains(coordinates(shape_), v);
    };
    if (operands_of(e) <= 1) return e;
    const Expr element = guard(reached, whole, cast(whole.type(), 0));
    if (std::ranges::any_of(free_variables(element), is_inner)) return e;
    return cast(e.type(), b_.emit(Tensor(shape_, element)).element());
  }

  Builder& b_;
  Shape shape_;
  int64_t most_;
};

}  // namespace

Module limit_operands(Module module, int64_t most) {
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    if (!node.is<Map>() || std::ssize(node.inputs) <= most) return std::nullopt;
    const Tensor formula = formula_of(node);
    return Values{b.emit(Tensor(
        formula.shape(), OperandLimiter(b, formula.shape(), most).limit(formula.element(), true)))};
  });
  return module;
}

}  // namespace flambeau
