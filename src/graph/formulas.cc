#include "graph/formulas.h"

#include "expr/traverse.h"
#include "graph/builder.h"

namespace flambeau {

Tensor formula_of(const Node& node) { return define(node.op, tensors_of(node.inputs)); }

Exprs reads_of(const Tensor& formula, const Value& source) {
  Exprs reads = nodes_of(formula.element(), Kind::Load);
  std::erase_if(reads, [&](const Expr& read) { return read.arg(0) != source.memory(); });
  return reads;
}

std::optional<Index> follow_permutation(const Tensor& formula, const Value& source,
                                        const Index& at) {
  const Exprs reads = reads_of(formula, source);
  if (reads.size() != 1) return std::nullopt;
  Index unread = coordinates(formula.shape()), result(formula.rank());
  for (int64_t axis = 0; axis < source.rank(); ++axis) {
    if (source.size(axis).is(1)) continue;
    const Expr& i = reads[0].arg(axis + 1);
    if (!i.is_counter() || !contains(unread, i) || i.extent() != source.size(axis)) {
      return std::nullopt;
    }
    const int64_t to = position_of(unread, i);
    result[to] = at[axis];
    unread[to] = 0;
  }
  return unread == Index(formula.rank()) ? std::optional(result) : std::nullopt;
}

std::optional<Index> follow(const Tensor& formula, const Value& source, const Index& at) {
  if (std::optional<Index> permuted = follow_permutation(formula, source, at)) return permuted;
  const Shape &from = source.shape(), &to = formula.shape();
  if (element_count(from) != element_count(to)) return std::nullopt;
  if (reads_of(formula, source) != Exprs{source(reshape_index(coordinates(to), to, from))}) {
    return std::nullopt;
  }
  return reshape_index(at, from, to);
}

KernelFormulas::KernelFormulas(const Function& body) {
  for (const Value& param : body.params) {
    set(param, flat(buffers_.emplace_back(buffer("in", param.dtype())), param.shape()));
  }
  for (const Node& node : body.nodes) producers_.emplace(node.output(), &node);
}

Tensor KernelFormulas::of(const Value& value) {
  if (!known_.contains(value)) {
    const Node& node = *producers_.at(value);
    set(value, define(node.op, of(node.inputs)));
  }
  return known_.at(value);
}

Tensors KernelFormulas::of(const Values& values) {
  return mapped(values, [&](const Value& value) { return of(value); });
}

std::optional<Tensor> main_offsets(const Function& body) {
  KernelFormulas formulas(body);
  std::unordered_map<Expr, int64_t> weights;
  for (size_t i = 0; i < body.params.size(); ++i) {
    weights.emplace(formulas.buffers()[i], guess(element_count(body.params[i].shape())));
  }
  for (const Node& node : body.nodes) {
    if (!is_tiled(node.op)) continue;
    const Expr tiles = buffer("tiles", node.output().dtype());
    formulas.set(node.output(), flat(tiles, node.output().shape()));
    weights.emplace(tiles, INT64_MAX);
  }
  const Tensor result = formulas.of(body.results[0]);
  const Exprs reads = nodes_of(result.element(), Kind::Load);
  if (reads.empty()) return std::nullopt;
  const auto weight = [&](const Expr& read) { return weights.at(read.arg(0)); };
  return Tensor(result.shape(), std::ranges::max(reads, {}, weight).arg(1));
}

}  // namespace flambeau
