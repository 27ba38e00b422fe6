#include "schedule/epilogue.h"

#include "expr/traverse.h"

namespace flambeau {

Epilogue::Epilogue(Writer& w, const Function& body, const Node& anchor,
                   const KernelFormulas& formulas, const Arrays& outs)
    : w_(w),
      body_(body),
      anchor_(anchor),
      formulas_(formulas),
      outs_(outs),
      quantiser_(body.nodes.back().as<Quantise>()) {}

void Epilogue::operator()(const Index& at, const Expr& element) const {
  require(quantiser_ == nullptr, name_of(anchor_.op), " cannot quantise its result");
  const auto [offset, value] = offset_and_value({at, element});
  w_.store(outs_[0][offset], value);
}

void Epilogue::write_block(const std::function<Element(const Expr&)>& element) const {
  const Expr first = offset_and_value(element(0)).first;
  quantiser_->write_block(w_, quantiser_->in_vectors(w_), outs_, first / quantiser_->depth,
                          first % quantiser_->depth / quantiser_->block, [&](const Expr& place) {
                            return offset_and_value(element(place)).second;
                          });
}

Exprs Epilogue::accesses(const Index& at) const {
  const auto [offset, value] =
      offset_and_value({at, variable("element", anchor_.output().dtype())});
  Exprs reads = nodes_of(value, Kind::Load);
  if (quantiser_ != nullptr && !quantiser_->keeps_operand) return reads;
  return joined({outs_.back()[offset]}, reads);
}

std::pair<Expr, Expr> Epilogue::offset_and_value(const Element& element) const {
  KernelFormulas formulas = formulas_;
  ByValue<Index> positions{{anchor_.output(), element.at}};
  formulas.set(anchor_.output(), Tensor(anchor_.output().shape(), element.value));
  for (const Node& node : body_.nodes) {
    if (node.is<Quantise>()) break;
    const auto source =
        std::ranges::find_if(node.inputs, [&](const Value& v) { return positions.contains(v); });
    if (source == node.inputs.end()) continue;
    const std::optional<Index> position = follow(formula_of(node), *source, positions.at(*source));
    if (!position) throw Error("what follows a tiled operator in a kernel must be one-to-one");
    positions.emplace(node.output(), *position);
    formulas.set(node.output(),
                 Tensor(node.output().shape(), formulas.of(node.output())(*position)));
  }
  const Value& result = quantiser_ == nullptr ? body_.results[0] : body_.nodes.back().inputs[0];
  require(positions.contains(result), "a kernel's result must follow from its tiled operator");
  return {flatten(positions.at(result), result.shape()), formulas.of(result).element()};
}

}  // namespace flambeau
