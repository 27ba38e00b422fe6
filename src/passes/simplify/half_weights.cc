// A program may keep its weights in a half type and compute in float32, by widening each weight
// where it is used. Done as written, that would make a float32 copy on every call. So the widening
// moves past views and lookups, and a matmul takes the half weight itself.
#include "graph/builder.h"
#include "graph/formulas.h"
#include "loops/views.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

class Deferrer {
 public:
  explicit Deferrer(const Module& module) : halves_(constants_of(module)) {
    std::erase_if(halves_, [](const Value& value) { return !is_half(value.dtype()); });
  }

  std::optional<Values> operator()(Builder& b, const Node& node) {
    if (node.is<GroupedMatmul>() || (node.is<Matmul>() && node.output().rank() == 2)) {
      const auto half = half_of_.find(node.inputs[Matmul::kRight]);
      if (half == half_of_.end()) return std::nullopt;
      return Values{b.emit(node.op, tensors_of(with(node.inputs, Matmul::kRight, half->second)))};
    }
    if (!node.is<Map>()) return std::nullopt;
    const std::optional<Expr> read = half_read_by(formula_of(node).element());
    if (!read) return std::nullopt;
    const Value half = b.emit(Tensor(node.output().shape(), *read)), wide = b.emit(widen(half));
    half_of_.emplace(wide, half);
    return Values{wide};
  }

 private:
  /// If `e` is an element of a half-precision weight cast to float32, the element before the cast.
  std::optional<Expr> half_read_by(const Expr& e) const {
    if (e.kind() == Kind::Load && half_of_.contains(Value(e.arg(0)))) {
      return half_of_.at(Value(e.arg(0)))(part(e.args(), 1));
    }
    const bool widens = e.kind() == Kind::Cast && e.type() == DType::F32 &&
                        e.arg(0).kind() == Kind::Load && halves_.contains(Value(e.arg(0).arg(0)));
    return widens ? std::optional(e.arg(0)) : std::nullopt;
  }

  ValueSet halves_;
  ByValue<Value> half_of_;  ///< Keyed by the float32 value that it widens to.
};

}  // namespace

Module defer_widening(Module module) {
  module.main = rewrite(module.main, Deferrer(module));
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
