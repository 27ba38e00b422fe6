// Passes over constants. None computes on weights: they add to `prepare`, which the driver runs.
#include "expr/traverse.h"
#include "graph/builder.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// A table of sines, or of what an index picks, is worth storing up to this size, however small its
/// ingredients.
constexpr int64_t kLargestTableBytes = int64_t{1} << 20;

int64_t bytes_of(const Value& value) { return estimate(value.type().bytes()); }

bool worth_storing(const Node& node, int64_t ingredient_bytes) {
  const auto* map = node.as<Map>();
  if (map == nullptr) return true;
  const int64_t bytes = bytes_of(node.output());
  const auto is_slow = [](const Expr& e) {
    return e.kind() == Kind::Call || (e.kind() == Kind::Load && nodes_of(e, Kind::Load).size() > 1);
  };
  if (bytes <= kLargestTableBytes && std::ranges::any_of(nodes_of(map->body), is_slow)) return true;
  return !node.inputs.empty() && bytes <= ingredient_bytes;
}

}  // namespace

Module prepare_constants(Module module) {
  struct Known {
    Value in_prepare;
    int64_t stored_bytes;  ///< Its own if it is stored, and otherwise its ingredients'.
  };
  ByValue<Known> known;
  for (const Value& value : constants_of(module)) {
    known.emplace(value, Known{value, bytes_of(value)});
  }
  Builder prepare;
  for (const Node& node : module.prepare.nodes) prepare.append(node);
  Values stored = module.prepare.results;

  module.main = rewrite(module.main, [&](Builder&, const Node& node) -> std::optional<Values> {
    const bool constant =
        is_computation(node.op) && mentioned_symbols(node).empty() &&
        std::ranges::all_of(node.inputs, [&](const Value& v) { return known.contains(v); });
    if (!constant) return std::nullopt;
    Tensors inputs;
    int64_t ingredient_bytes = 0;
    for (const Value& input : node.inputs) {
      inputs.push_back(known.at(input).in_prepare);
      ingredient_bytes += known.at(input).stored_bytes;
    }
    prepare.set_origin(node.origin);
    const Value made = prepare.emit(node.op, inputs);
    if (!worth_storing(node, ingredient_bytes)) {
      known.emplace(node.output(), Known{made, ingredient_bytes});
      return std::nullopt;
    }
    known.emplace(made, Known{made, bytes_of(made)});
    return Values{stored.emplace_back(made)};
  });
  module.prepare = prepare.finish(tensors_of(stored));
  return clean(std::move(module));
}

Module fold_batch_norms(Module module) {
  const Values constants = constants_of(module);
  const ValueSet is_constant(constants.begin(), constants.end());
  ByValue<int> uses = count_uses(module.main);
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    if (!node.is<ChannelAffine>() || uses[node.inputs[0]] != 1) return std::nullopt;
    const Node* conv = b.producer(node.inputs[0]);
    if (conv == nullptr || !conv->is<Conv>() || is_half(conv->inputs[1].dtype())) {
      return std::nullopt;
    }
    for (const Value& value : joined(part(conv->inputs, 1), part(node.inputs, 1))) {
      if (!is_constant.contains(value)) return std::nullopt;
    }
    const Value &weight = conv->inputs[1], &scale = node.inputs[1], &shift = node.inputs[2];
    const Tensor scaled =
        compute(weight.shape(), [&](const Index& i) { return weight(i) * scale({i[0]}); });
    const Tensor bias = compute(shift.shape(), [&](const Index& i) {
      return conv->inputs.size() > 2 ? conv->inputs[2](i) * scale(i) + shift(i) : shift(i);
    });
    b.set_origin(conv->origin);
    return Values{b.emit(conv->op, {conv->inputs[0], scaled, bias})};
  });
  return clean(std::move(module));
}

Module share_packed_weights(Module module) {
  ByValue<Tensor> unpacked;
  for (const Node& node : module.prepare.nodes) {
    const auto* pack = node.as<Pack>();
    if (pack == nullptr || !contains(module.prepare.results, node.output())) continue;
    const Value& weight = node.inputs[0];
    unpacked.emplace(weight, pack->unpack(node.output(), weight.size(pack->transposed ? -2 : -1)));
  }
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    const auto is_packed = [&](const Value& value) { return unpacked.contains(value); };
    if (!node.is<Map>() || std::ranges::none_of(node.inputs, is_packed)) return std::nullopt;
    return Values{b.emit(node.op, mapped(node.inputs, [&](const Value& value) -> Tensor {
                           return is_packed(value) ? unpacked.at(value) : Tensor(value);
                         }))};
  });
  return clean(std::move(module));
}

}  // namespace flambeau
