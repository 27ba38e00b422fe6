#include "frontend/pt2/effects.h"

#include <ranges>

#include "frontend/aten/converter.h"
#include "frontend/pt2/python.h"

namespace flambeau {
namespace {

/// Most overloads that take `out=` have that in their name. The others are named for a result.
bool takes_out(std::string_view op) {
  constexpr auto kNamedForResult = std::to_array<std::string_view>(
      {"values", "values_stable", "dim_values", "dim_max", "dim_min", "grad_input", "result",
       "inverse", "sign", "eigvals", "eigenvalues", "a", "L", "U", "X"});
  const std::string_view overload = op.substr(op.rfind('.') + 1);
  if (!op.starts_with("aten.") || overload == "dtype_layout" || overload == "output_mask") {
    return false;
  }
  return overload.find("out") != std::string_view::npos || overload.starts_with("Out") ||
         contains(kNamedForResult, overload);
}

bool has_effect(const pt2::Node& node) {
  const std::string& op = node.origin.op;
  if (pt2::is_python_function(op)) return false;
  const bool gives_nothing = pt2::Argument{node.outputs}.names().empty();
  const bool updates_statistics = std::ranges::any_of(node.arguments, [](const auto& each) {
    return each.first.starts_with("running_") && !each.second.names().empty();
  });
  // A program may call one of these only to raise an error on a bad matrix.
  constexpr auto kChecksMatrix = std::to_array<std::string_view>(
      {"linalg_cholesky", "cholesky", "linalg_inv", "inverse", "linalg_solve"});
  const bool checks_matrix =
      contains(kChecksMatrix, base_name(op)) ||
      std::ranges::any_of(node.arguments, [](const auto& x) { return x.first == "check_errors"; });
  return !op.starts_with("aten.") || checks_matrix || is_in_place(op) || takes_out(op) ||
         gives_nothing || updates_statistics;
}

}  // namespace

size_t out_argument_count(const pt2::Node& node) {
  if (!takes_out(node.origin.op)) return 0;
  return std::min(std::max<size_t>(node.outputs.size(), 1), node.arguments.size());
}

std::vector<const pt2::Node*> needed_nodes(const pt2::Graph& graph, std::set<std::string>& live) {
  const auto use = [&](const pt2::Argument& argument) {
    for (const pt2::Name& name : argument.names()) live.insert(name.text);
  };
  std::ranges::for_each(graph.outputs, use);
  std::vector<const pt2::Node*> needed;
  for (const pt2::Node& node : std::views::reverse(graph.nodes)) {
    const auto is_live = [&](const pt2::Name& name) { return live.contains(name.text); };
    if (!has_effect(node) && std::ranges::none_of(pt2::Argument{node.outputs}.names(), is_live)) {
      continue;
    }
    for (const auto& [name, argument] : node.arguments) use(argument);
    needed.push_back(&node);
  }
  std::ranges::reverse(needed);
  return needed;
}

}  // namespace flambeau
