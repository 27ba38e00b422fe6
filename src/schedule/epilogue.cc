#include "schedule/epilogue.h"

#include "expr/traverse.h"

namespace flambeau {

void Epilogue::operator()(const Index& at, const Expr& element) const {
  const Store store = store_of(at, element);
  w_.store(store.element, store.value);
}

Exprs Epilogue::accesses(const Index& at) const {
  const Store store = store_of(at, variable("element", anchor_.output().dtype()));
  return joined({store.element}, nodes_of(store.value, Kind::Load));
}

Store Epilogue::store_of(const Index& at, const Expr& element) const {
  KernelFormulas formulas = formulas_;
  ByValue<Index> positions{{anchor_.output(), at}};
  formulas.set(anchor_.output(), Tensor(anchor_.output().shape(), element));
  for (const Node& node : body_.nodes) {
    const auto source =
        std::ranges::find_if(node.inputs, [&](const Value& v) { return positions.contains(v); });
    if (source == node.inputs.end()) continue;
    const std::optional<Index> position = follow(formula_of(node), *source, positions.at(*source));
    if (!position) throw Error("what follows a tiled operator in a kernel must be one-to-one");
    positions.emplace(node.output(), *position);
    formulas.set(node.output(),
                 Tensor(node.output().shape(), formulas.of(node.output())(*position)));
  }
  const Value& result = body_.results[0];
  return {out_[flatten(positions.at(result), result.shape())], formulas.of(result).element()};
}

}  // namespace flambeau
