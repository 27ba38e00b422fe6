// Merges the projections of one input, such as a layer's queries, keys and values, into one matmul.
// That saves launches, and gives the threads more tasks to share.
#include "graph/builder.h"
#include "graph/formulas.h"
#include "loops/views.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// A matmul by a constant, with its bias if it has one.
struct Projection {
  Tensor weight;  ///< [columns, depth]
  std::optional<Value> bias;
  Value result;
  const Node* quantised;  ///< The Dequantise that gives the weight, or null.

  bool is_like(const Projection& other) const {
    const auto form = [](const Node* node) {
      return node == nullptr
                 ? std::nullopt
                 : std::optional(std::pair(node->as<Dequantise>()->encoding, node->inputs.size()));
    };
    return weight.dtype() == other.weight.dtype() && form(quantised) == form(other.quantised);
  }
};

/// Quantised weights are concatenated part by part (integers, scales, zero points), and so stay
/// integers.
Tensor joined_weights(Builder& b, const std::vector<Projection>& group) {
  if (group[0].quantised == nullptr) {
    return concat(mapped(group, [](const Projection& p) { return p.weight; }), 0);
  }
  Dequantise op = *group[0].quantised->as<Dequantise>();
  op.axis = 1;
  for (const Projection& p : group) {
    op.largest = std::max(op.largest, p.quantised->as<Dequantise>()->largest);
  }
  return b.emit(
      op, mapped(sequence(0, std::ssize(group[0].quantised->inputs)), [&](int64_t i) {
        return concat(
            mapped(group, [&](const Projection& p) -> Tensor { return p.quantised->inputs[i]; }),
            0);
      }));
}

Tensor with_bias(const Tensor& y, const Tensor& bias) {
  return compute(y.shape(), [&](const Index& i) { return y(i) + widen(bias({i[1]})); });
}

class Finder {
 public:
  explicit Finder(const Module& module)
      : uses_(count_uses(module.main)), constants_(constants_of(module)) {
    for (const Node& node : module.main.nodes) {
      if (node.is<Dequantise>()) quantised_.emplace(node.output(), &node);
      for (const Value& input : node.inputs) readers_[input].push_back(&node);
    }
  }

  /// A matmul is merged only if all its readers are views. Any other reader might be fused into it
  /// as an epilogue, which merging would prevent.
  std::optional<Projection> projection_at(const Node& node) {
    const auto* matmul = node.as<Matmul>();
    if (matmul == nullptr || node.output().rank() != 2 ||
        !(constants_.contains(node.inputs[Matmul::kRight]) ||
          quantised_.contains(node.inputs[Matmul::kRight]))) {
      return std::nullopt;
    }
    const Value &weight = node.inputs[Matmul::kRight], &product = node.output();
    Projection found{matmul->transposed ? Tensor(weight) : transpose(weight, 0, 1), std::nullopt,
                     product, quantised_.contains(weight) ? quantised_.at(weight) : nullptr};
    if (uses_[product] == 1 && readers_[product].size() == 1) {
      const Node& reader = *readers_[product][0];
      for (const Value& input : reader.inputs) {
        if (adds_bias(reader, product, input)) {
          found = {found.weight, input, reader.output(), found.quantised};
        }
      }
    }
    const std::vector<const Node*>& readers = readers_[found.result];
    const auto is_view = [](const Node* reader) {
      return reader->is<Map>() && reader->inputs.size() == 1 &&
             reader->as<Map>()->body.kind() == Kind::Load;
    };
    const bool suits =
        std::ssize(readers) == uses_[found.result] && std::ranges::all_of(readers, is_view);
    return suits ? std::optional(found) : std::nullopt;
  }

 private:
  bool adds_bias(const Node& node, const Value& product, const Value& bias) const {
    return node.is<Map>() && constants_.contains(bias) && bias.shape() == Shape{product.size(1)} &&
           bias.dtype() == product.dtype() &&
           element_count(node.output().shape()) == element_count(product.shape()) &&
           formula_of(node).element() ==
               reshape(with_bias(product, bias), node.output().shape()).element();
  }

  ByValue<int> uses_;
  ValueSet constants_;
  ByValue<const Node*> quantised_;
  ByValue<std::vector<const Node*>> readers_;
};

/// Emits one matmul for the group, and records in `parts` the slice that replaces each projection's
/// result.
void merge(Builder& b, const Value& left, const std::vector<Projection>& group,
           ByValue<Tensor>& parts) {
  Value merged = b.emit(Matmul{true}, {left, joined_weights(b, group)});
  if (std::ranges::any_of(group, [](const Projection& p) { return p.bias.has_value(); })) {
    const Tensors biases = mapped(group, [&](const Projection& p) -> Tensor {
      return p.bias ? Tensor(*p.bias) : full({p.weight.size(0)}, cast(merged.dtype(), -0.0));
    });
    merged = b.emit(with_bias(merged, b.emit(Copy(), {concat(biases, 0)})));
  }
  Expr first = 0;
  for (const Projection& p : group) {
    parts.emplace(p.result, reshape(slice(merged, 1, first, p.weight.size(0)), p.result.shape()));
    first = first + p.weight.size(0);
  }
}

}  // namespace

Module merge_projections(Module module, const ModulePatterns& apart) {
  Finder finder(module);
  ByValue<std::vector<Projection>> groups;  // Keyed by the result of the group's first matmul.
  ByValue<Value> first_of;                  // Keyed by the input that a group shares.
  for (const Node& node : module.main.nodes) {
    if (apart.has(node)) continue;
    if (const std::optional<Projection> found = finder.projection_at(node)) {
      std::vector<Projection>& group =
          groups[first_of.try_emplace(node.inputs[Matmul::kLeft], node.output()).first->second];
      if (group.empty() || group[0].is_like(*found)) {
        group.push_back(*found);
      }
    }
  }
  ByValue<Tensor> parts;
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    if (!has_formula(node.op)) return std::nullopt;
    const auto group = groups.find(node.output());
    if (group != groups.end() && group->second.size() > 1) {
      merge(b, node.inputs[Matmul::kLeft], group->second, parts);
    }
    const auto found = parts.find(node.output());
    return found == parts.end() ? std::nullopt : std::optional(Values{b.emit(found->second)});
  });
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
