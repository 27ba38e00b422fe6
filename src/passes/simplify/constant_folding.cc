// Constant folding. It computes nothing itself: it moves nodes into the function `prepare`, which
// the driver compiles and runs once, one weight at a time.
#include "expr/traverse.h"
#include "graph/builder.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// The result of a maths function or of a gather is worth storing up to this size, however small
/// its operands are.
constexpr int64_t kLargestTableBytes = int64_t{1} << 20;

bool worth_storing(const Node& node, int64_t operand_bytes) {
  const auto* map = node.as<Map>();
  if (map == nullptr) return true;
  const int64_t bytes = node.output().type().likely_bytes();
  const auto is_slow = [](const Expr& e) {
    return e.kind() == Kind::Call || (e.kind() == Kind::Load && nodes_of(e, Kind::Load).size() > 1);
  };
  if (bytes <= kLargestTableBytes && std::ranges::any_of(nodes_of(map->body), is_slow)) return true;
  return !node.inputs.empty() && bytes <= operand_bytes;
}

}  // namespace

Module fold_constants(Module module) {
  struct Known {
    Value in_prepare;
    int64_t stored_bytes;  ///< The value's size if it is stored, or else its operands' size.
  };
  ByValue<Known> known;
  for (const Value& value : constants_of(module)) {
    known.emplace(value, Known{value, value.type().likely_bytes()});
  }
  Builder prepare;
  for (const Node& node : module.prepare.nodes) prepare.append(node);
  Values stored = module.prepare.results;

  module.main = rewrite(module.main, [&](Builder&, const Node& node) -> std::optional<Values> {
    const bool constant =
        is_foldable(node.op) && mentioned_symbols(node).empty() &&
        std::ranges::all_of(node.inputs, [&](const Value& v) { return known.contains(v); });
    if (!constant) return std::nullopt;
    Tensors inputs;
    int64_t operand_bytes = 0;
    for (const Value& input : node.inputs) {
      inputs.push_back(known.at(input).in_prepare);
      operand_bytes += known.at(input).stored_bytes;
    }
    prepare.set_origin(node.origin);
    const Values made = prepare.emit_all(node.op, inputs);
    if (!worth_storing(node, operand_bytes)) {
      known.emplace(node.output(), Known{made[0], operand_bytes});
      return std::nullopt;
    }
    for (const Value& value : made) {
      known.emplace(stored.emplace_back(value), Known{value, value.type().likely_bytes()});
    }
    return made;
  });
  module.prepare = prepare.finish(tensors_of(stored));
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
