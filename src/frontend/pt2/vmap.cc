// The part of GraphImporter for vmap. An export holds the nodes for one example inline. Marker
// calls open and close the region, and take tensors into it and out of it.
#include "frontend/pt2/graph_importer.h"

namespace flambeau {
namespace {

std::string_view function_of(std::string_view op) { return op.substr(op.rfind('.') + 1); }

}  // namespace

bool marks_vmap(std::string_view op) {
  constexpr auto kMarks = std::to_array<std::string_view>(
      {"lazy_load_decompositions", "_vmap_increment_nesting", "_add_batch_dim", "_remove_batch_dim",
       "_vmap_decrement_nesting"});
  return op.starts_with("torch.") && contains(kMarks, function_of(op));
}

void GraphImporter::import_vmap(const pt2::Node& node) {
  const std::string_view function = function_of(node.origin.op);
  if (function == "lazy_load_decompositions") return;
  NamedArgs numbered;
  for (const auto& [name, argument] : node.arguments) {
    numbered.emplace(cat(numbered.size()), evaluate(argument));
  }
  Args args("", std::move(numbered));
  if (function == "_vmap_increment_nesting") {  // (count, randomness)
    vmaps_.push_back({{b_, args.number("0"), args.text("1") == "different"}});
    return;
  }
  require(!vmaps_.empty(), "expected it inside a vmap");
  Vmap& open = vmaps_.back();
  if (function == "_add_batch_dim") {  // (tensor, axis, level)
    const Tensor x = args.tensor("0");
    const Value row = b_.emit(open.region.one_of(x, args.axis("1", x.rank())));
    return bind(node.outputs.at(0), open.operands.emplace_back(row));
  }
  if (function == "_remove_batch_dim") {  // (tensor, level, count, axis)
    open.results.push_back(args.tensor("0"));
    open.destinations.emplace_back(&node, args.axis("3", open.results.back().rank() + 1));
    return bind_placeholders(node);  // Until the region is closed.
  }
  const Vmap closed = std::move(open);
  vmaps_.pop_back();
  if (std::ranges::any_of(closed.operands, [](const Alias& x) { return x.storage()->written; })) {
    refuse({"a function under vmap that leaves its operands alone", "one that writes to them",
            "clone the operand first"});
  }
  const Tensors results = closed.region.finish(closed.results);
  for (size_t i = 0; i < results.size(); ++i) {
    const auto& [exit, axis] = closed.destinations[i];
    const pt2::Argument& output = exit->outputs.at(0);
    bind(output, Alias(b_.emit(conform(move_axis(results[i], 0, axis), meta_of(output)))));
  }
}

}  // namespace flambeau
