// Grouped-query attention (GQA) with few queries.
#include <ranges>

#include "graph/builder.h"
#include "loops/views.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// A few queries leave vector lanes empty, so the query heads that share a KV head become more
/// queries of one head. The keys are then read only once.
std::optional<Values> heads_as_queries(Builder& b, const Node& node) {
  const auto* op = node.as<Attention>();
  if (op == nullptr || op->causal) return std::nullopt;
  Tensors in = tensors_of(node.inputs);
  const Shape shape = in[Attention::kQuery].shape();
  const Expr &queries = shape[1], heads = in[Attention::kKey].size(2), group = shape[2] / heads;
  if (group.as_int().value_or(1) <= 1 || !proved(queries <= kPanelWidth / 2)) {
    return std::nullopt;
  }
  const auto fold = [&](const Tensor& x) {  // Of [batch, heads, queries, any].
    return reshape(x, {x.size(0), heads, group * queries, x.size(3)});
  };
  in[Attention::kQuery] = transpose(fold(transpose(in[Attention::kQuery], 1, 2)), 1, 2);
  for (Tensor& mask : in | std::views::drop(int{Attention::kMask})) mask = fold(mask);
  const Tensor y = transpose(b.emit(*op, in), 1, 2);
  return Values{b.emit(transpose(reshape(y, {shape[0], shape[2], queries, y.size(3)}), 1, 2))};
}

}  // namespace

Module fold_query_heads(Module module) {
  module.main = rewrite(module.main, heads_as_queries);
  return module;
}

}  // namespace flambeau
