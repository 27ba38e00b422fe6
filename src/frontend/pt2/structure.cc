#include "frontend/pt2/structure.h"

#include <cmath>
#include <unordered_set>

#include "io/lexer.h"

namespace flambeau {
namespace {

using pt2::Tree;

std::string literal_json(const Arg& arg) {
  if (const auto* text = arg.as<std::string>()) return quote(*text);
  const auto* number = arg.as<Expr>();
  if (number == nullptr) return "null";
  const double value = number->as_real().value_or(0);
  if (std::isfinite(value)) return cat(*number);
  return std::isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity";
}

std::string leaf_json(const Binding& leaf) {
  if (is_literal(leaf)) {
    return cat(R"({"kind":"literal","value":)", literal_json(std::get<Arg>(leaf)), "}");
  }
  return std::holds_alternative<Alias>(leaf) ? R"({"kind":"tensor"})" : R"({"kind":"number"})";
}

std::string tree_json(const Tree& tree, const Bindings& leaves, size_t& next) {
  if (tree.kind == Tree::Kind::Leaf) {
    if (next == leaves.size()) {
      throw FormatError("the program's call structure does not match its graph");
    }
    return leaf_json(leaves[next++]);
  }
  constexpr std::array kKinds{"", "tuple", "list", "dict", "namedtuple", "record"};
  const std::string items =
      join(tree.children, ",", [&](const Tree& child) { return tree_json(child, leaves, next); });
  return cat(R"({"kind":")", kKinds.at(static_cast<size_t>(tree.kind)), R"(","name":)",
             quote(tree.type_name), R"(,"keys":[)", join(tree.keys, ","), R"(],"items":[)", items,
             "]", tree.context ? R"(,"context":)" + quote(*tree.context) : "", "}");
}

std::string tree_json(const Tree& tree, const Bindings& leaves) {
  size_t next = 0;
  return tree_json(tree, leaves, next);
}

void collect_names(const Tree& tree, const std::string& path, std::vector<std::string>& names) {
  if (tree.kind == Tree::Kind::Leaf) {
    names.push_back(path.empty() ? cat("output_", names.size()) : path);
  }
  for (size_t i = 0; i < tree.children.size(); ++i) {
    const bool named = !tree.keys.empty() && tree.keys[i].starts_with('"');
    const std::string key = named ? Lexer(tree.keys[i]).string() : cat(i);
    collect_names(tree.children[i], path.empty() ? (named ? key : "") : cat(path, ".", key), names);
  }
}

}  // namespace

bool is_literal(const Binding& leaf) {
  const auto* arg = std::get_if<Arg>(&leaf);
  return arg != nullptr && (arg->as<Expr>() == nullptr || arg->as<Expr>()->kind() == Kind::Const);
}

std::string describe_structure(const pt2::Program& program, const Bindings& inputs,
                               const Bindings& outputs) {
  return cat(R"({"names":[)", join(program.argument_names, ",", quote), R"(],"inputs":)",
             tree_json(program.inputs, inputs), R"(,"outputs":)",
             tree_json(program.outputs, outputs),
             program.depends_on.empty()
                 ? ""
                 : cat(R"(,"depends_on":[)", join(program.depends_on, ",", quote), "]"),
             "}");
}

std::vector<std::string> output_names(const Tree& outputs) {
  std::vector<std::string> names;
  collect_names(outputs, "", names);
  std::unordered_multiset<std::string> taken(names.begin(), names.end());
  for (size_t i = 0; i < names.size(); ++i) {
    while (taken.count(names[i]) > 1) {
      taken.erase(taken.find(names[i]));
      taken.insert(names[i] += cat("_", i));
    }
  }
  return names;
}

}  // namespace flambeau
