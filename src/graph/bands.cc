#include "graph/bands.h"

#include "expr/traverse.h"
#include "graph/formulas.h"
#include "loops/views.h"

namespace flambeau {
namespace {

/// A band of any other reduction would compute all of it again.
bool reduces_only_rows(const Function& body) {
  return std::ranges::all_of(body.nodes, [&](const Node& node) {
    if (!has_formula(node.op) || node.is<Pack>()) return false;
    if (const auto* norm = node.as<LayerNorm>()) {
      const Shape& shape = node.output().shape();
      return norm->axes == Ints{std::ssize(shape) - 1} && shape.back() == body.results[0].size(-1);
    }
    return nodes_of(formula_of(node).element(), Kind::Reduce).empty();
  });
}

/// The parameter that holds the operand with its rows in order, and that nothing else reads.
std::optional<int64_t> source_of(const Function& body, const Node& anchor, const Banding& banding) {
  if (!banding.operand) return std::nullopt;
  KernelFormulas formulas(body);
  const Tensors in = formulas.of(anchor.inputs);
  const Tensor rows = move_axis(in[*banding.operand], banding.operand_axis, 0);
  formulas.set(anchor.output(), anchor.output());
  const Tensors others = with(in, *banding.operand, formulas.of(body.results[0]));
  for (const int64_t i : sequence(0, std::ssize(body.params))) {
    const Expr& memory = formulas.buffers()[i];
    const auto reads_it = [&](const Tensor& x) { return depends_on(x.element(), memory); };
    if (element_count(rows.shape()) == element_count(body.params[i].shape()) &&
        rows.element() == flat(memory, rows.shape()).element() &&
        std::ranges::none_of(others, reads_it)) {
      return i;
    }
  }
  return std::nullopt;
}

bool is_row_major(const Function& body) {
  const Shape& shape = body.results[0].shape();
  const std::optional<Tensor> offsets = main_offsets(body);
  return offsets && offsets->element() == flatten(coordinates(shape), shape);
}

}  // namespace

bool is_chain(const Function& body) { return body.nodes.back().is<Fused>(); }

std::optional<Link> as_link(const Node& kernel) {
  if (!kernel.is<Fused>() || kernel.outputs.size() != 1) return std::nullopt;
  const Function& body = kernel.regions[0];
  if (body.nodes.back().is<Quantise>()) return std::nullopt;
  for (const Node& node : body.nodes) {
    const std::optional<Banding> banding = banding_of(node.op, types_of(node.inputs));
    if (!banding) continue;
    const std::optional<int64_t> source = source_of(body, node, *banding);
    return Link{kernel.output(), banding,
                source ? std::optional(kernel.inputs[*source]) : std::nullopt,
                banding->is_row_major && (!is_tiled(node.op) || is_row_major(body))};
  }
  if (std::ranges::any_of(body.nodes, is_tiled, &Node::op) || !reduces_only_rows(body)) {
    return std::nullopt;
  }
  return Link{kernel.output()};
}

bool feeds(const Link& first, const Link& second, const ByValue<int>& uses) {
  return first.stores_in_order && second.source == first.result && uses.at(first.result) == 1;
}

std::optional<Banding> lines_of_chain(const std::vector<Link>& links) {
  const auto has_window = [](const Link& link) { return link.banding && link.banding->window; };
  const auto windowed = std::ranges::find_if(links, has_window);
  if (std::ranges::count_if(links, has_window) > 1) return std::nullopt;
  const std::optional<Banding> lines = (windowed == links.end() ? links.back() : *windowed).banding;
  if (!lines) return std::nullopt;
  for (auto link = links.begin(); link != links.end(); ++link) {
    if (!link->banding || link == windowed) continue;
    const bool is_before = lines->window && link < windowed;
    const Expr count = lines->images * (is_before ? lines->window->lines : lines->rows);
    if (link->banding->rows / count * count != link->banding->rows) return std::nullopt;
  }
  return lines;
}

}  // namespace flambeau
