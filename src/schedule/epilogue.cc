#include "schedule/epilogue.h"

#include "expr/traverse.h"

namespace flambeau {

Stores::Stores(Writer& w, const Function& body, const Arrays& outs)
    : w_(w),
      body_(body),
      outs_(outs),
      main_(outs.size() == 1 ? body.results[0] : body.nodes.back().inputs[0]) {}

Exprs Stores::places(const Expr& offset) const {
  constexpr int64_t kIntegersAndScales = 2;
  return mapped(part(outs_, body_.nodes.back().is<Quantise>() ? kIntegersAndScales : 0),
                [&](const Array& out) { return out[offset]; });
}

void Stores::operator()(const Expr& offset, const Expr& value) const {
  if (outs_.size() == 1) return w_.store(outs_[0][offset], value);
  KernelFormulas formulas(body_);
  formulas.set(main_, Tensor(main_.shape(), w_.let("main", value)));
  for (const int64_t i : sequence(0, std::ssize(outs_))) {
    w_.store(outs_[i][offset], formulas.of(body_.results[i]).element());
  }
}

Epilogue::Epilogue(Writer& w, const Function& body, const Node& anchor,
                   const KernelFormulas& formulas, const Arrays& outs)
    : w_(w),
      body_(body),
      anchor_(anchor),
      formulas_(formulas),
      outs_(outs),
      quantiser_(body.nodes.back().as<Quantise>()),
      stores_(w, body, outs) {}

void Epilogue::operator()(const Index& at, const Expr& element) const {
  require(quantiser_ == nullptr, name_of(anchor_.op), " cannot quantise its result");
  const auto [offset, value] = offset_and_value({at, element});
  stores_(offset, value);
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
  return joined(stores_.places(offset), nodes_of(value, Kind::Load));
}

std::pair<Expr, Expr> Epilogue::offset_and_value(const Element& element) const {
  KernelFormulas formulas = formulas_;
  ByValue<Index> positions{{anchor_.output(), element.at}};
  formulas.set(anchor_.output(), Tensor(anchor_.output().shape(), element.value));
  for (const Node& node : body_.nodes) {
    if (positions.contains(stores_.main())) break;
    const auto source =
        std::ranges::find_if(node.inputs, [&](const Value& v) { return positions.contains(v); });
    if (source == node.inputs.end()) continue;
    const std::optional<Index> position = follow(formula_of(node), *source, positions.at(*source));
    if (!position) throw Error("what follows a tiled operator in a kernel must be one-to-one");
    positions.emplace(node.output(), *position);
    formulas.set(node.output(),
                 Tensor(node.output().shape(), formulas.of(node.output())(*position)));
  }
  const Value& result = stores_.main();
  require(positions.contains(result), "a kernel's result must follow from its tiled operator");
  return {flatten(positions.at(result), result.shape()), formulas.of(result).element()};
}

}  // namespace flambeau
