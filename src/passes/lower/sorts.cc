// Turns sorts into calls of the runtime's sort, which handles only integers. A kernel first maps
// each element to an integer key with the same ordering.

#include "graph/builder.h"
#include "graph/calls.h"
#include "loops/views.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// A float's magnitude is ordered as its bits are. Both zeros get the same key, and every NaN gets
/// the highest.
Expr key_of(const Expr& x) {
  const DType type = size_of(x.type()) == 8 || x.type() == DType::U32 ? DType::I64 : DType::I32;
  if (x.type() == DType::U64) return cast(type, x) ^ INT64_MIN;
  if (!is_float(x.type())) return cast(type, x);
  const Expr magnitude = bitcast(type, abs(x));
  return select(is_nan(x), highest_integer(type), select(x < 0, -magnitude, magnitude));
}

}  // namespace

Module lower_sorts(Module module) {
  module.main = rewrite(module.main, [](Builder& b, const Node& node) -> std::optional<Values> {
    const auto* sort = node.as<Argsort>();
    if (sort == nullptr) return std::nullopt;
    const int64_t last = node.output().rank() - 1;
    const auto in_rows = [&](const Tensor& x) { return move_axis(x, sort->axis, last); };
    const Value keys = b.emit(transform(in_rows(widen(node.inputs[0])), [&](const Expr& x) {
      return sort->descending ? !key_of(x) : key_of(x);
    }));
    const Value positions(TensorType{DType::I64, in_rows(node.output()).shape()});
    const Value ranks =
        b.emit(node.inputs.size() == 1 ? full(with(keys.shape(), last, 1), cast(DType::I64, 0))
                                       : in_rows(node.inputs[1]));
    if (sort->is_top_k) {
      b.append(
          call_node<builtin::TopK>({.keys = keys, .padding = {ranks}, .positions = positions}));
    } else {
      b.append(call_node<builtin::Sort>({.keys = keys, .ranks = ranks, .positions = positions}));
    }
    return Values{b.emit(move_axis(positions, last, sort->axis))};
  });
  return module;
}

}  // namespace flambeau
