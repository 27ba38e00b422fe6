// Quantisation on request: rounds constant weights to integers, and puts a Dequantise in their
// place.
#include "expr/traverse.h"
#include "graph/formulas.h"
#include "loops/views.h"
#include "passes/lower/layer.h"
#include "passes/lower/winograd.h"
#include "passes/passes.h"
#include "passes/quantise/rounding.h"
#include "passes/quantise/weights.h"

namespace flambeau {
namespace {

/// Quantising an embedding table with fewer elements saves too little to be worth the error.
constexpr int64_t kSmallestTable = int64_t{1} << 20;

class Quantiser {
 public:
  Quantiser(const Module& module, const QuantisePlan& plan, FormatPair formats, Weights& weights)
      : plan_(plan),
        formats_(formats),
        weights_(weights),
        discretised_(discretised_values(module.main)),
        prepared_(constants_of(module)) {
    for (const Constant& constant : module.constants) {
      if (constant.is_multiplied) multiplied_.insert(constant.value);
    }
    study(module.main);
  }

  std::optional<Values> operator()(Builder& b, const Node& node) {
    const std::optional<Value> weight = rounded_operand(node);
    if (!weight || !weights_.has(*weight) || !is_float(weight->dtype()) ||
        dequantise_behind(b, *weight) != nullptr) {
      return std::nullopt;
    }
    if (const std::string reason = reason_to_leave(node, *weight); !reason.empty()) {
      weights_.note(*weight, std::string(long_name(weight->dtype())), reason);
      return std::nullopt;
    }
    const Dequantise op = dequantise_for(formats_of(node, *weight), *weight,
                                         node.is<Map>() ? 1 : Layer::depth_axis(node));
    weights_.note(*weight, describe(op.encoding));
    const Tensor rounded = round_once(b, op, *weight);
    return Values{b.emit(node.op, mapped(node.inputs, [&](const Value& x) {
                           return x == *weight ? rounded : Tensor(x);
                         }))};
  }

 private:
  /// All uses of a weight share one Dequantise, so that a tied table is stored once.
  Value round_once(Builder& b, const Dequantise& op, const Value& weight) {
    const auto earlier = rounded_.find(weight);
    const Node* made = earlier == rounded_.end() ? nullptr : b.producer(earlier->second);
    if (made != nullptr && made->op == Op(op)) return made->output();
    const Value rounded = b.emit(op, round_weights(b, op, weight));
    return rounded_.insert_or_assign(weight, rounded).first->second;
  }

  void study(const Function& function) {
    for (const Node& node : function.nodes) {
      for (const Function& region : node.regions) study(region);
      const std::optional<Value> weight = rounded_operand(node);
      if (!weight || plan_.keep.has(node)) continue;
      if (node.is<Map>()) tables_.insert(*weight);
      if (node.is<Matmul>() && node.as<Matmul>()->transposed) multiplied_.insert(*weight);
    }
  }

  std::string reason_to_leave(const Node& node, const Value& weight) const {
    if (plan_.keep.has(node)) return "`keep` names it";
    if (widened(weight.dtype()) != DType::F32) return "float64 is never rounded";
    if (!prepared_.contains(weight)) return "it is expanded on each call";
    // In a mask, a table of sines or a filter bank, small values matter even next to large ones.
    if (weights_.all_sources(
            weight, [](const Constant& c) { return !c.is_learned || is_filter_bank(c); })) {
      return "it is fixed, and not learned";
    }
    if (node.is<Map>()) {
      if (!multiplied_.contains(weight) && proved(element_count(weight.shape()) < kSmallestTable)) {
        return "it is a small table";
      }
      if (weight.type().bytes().is(0)) return "it is empty";
    } else if (std::string reason = Layer::unsuited(node); !reason.empty()) {
      return reason;
    } else if (Layer::of(node).channels() < kPanelWidth) {
      return cat("it has fewer than ", kPanelWidth, " input channels");
    }
    return weights_.all_sources(weight, is_finite) ? "" : "it has an infinity or a NaN";
  }

  FormatPair formats_of(const Node& node, const Value& weight) const {
    // An embedding table's errors are not averaged by a sum, so it gets at least eight bits.
    FormatPair formats = formats_;
    if (tables_.contains(weight) && formats.weights->bits() < 8) {
      formats =
          formats.activations->bits() == 8 ? plan_.bytes : formats_for(Quantisation::Int8, {});
    }
    // Winograd's method does not rotate the activations, so its weights cannot be rotated.
    const bool is_rotated_in_vain = formats.rotation != Rotation::None && !node.is<Map>() &&
                                    !discretised_.contains(node.output()) &&
                                    plan_.winograd_side(Layer::of(node), weight, formats) != 0;
    if (!is_rotated_in_vain) return formats;
    return formats_for(formats.weights->bits() > 4 ? Quantisation::Int8 : Quantisation::Int4, {});
  }

  const QuantisePlan& plan_;
  FormatPair formats_;
  Weights& weights_;
  ValueSet discretised_, prepared_, tables_, multiplied_;
  ByValue<Value> rounded_;
};

}  // namespace

std::optional<Value> rounded_operand(const Node& node) {
  if (!node.is<Map>()) return Layer::weight_of(node);
  for (const Value& table : node.inputs) {
    for (const Expr& read : reads_of(formula_of(node), table)) {
      if (table.rank() == 2 && is_float(table.dtype()) &&
          !nodes_of(read.arg(1), Kind::Load).empty()) {
        return table;
      }
    }
  }
  return std::nullopt;
}

Module quantise_weights(Module module, const QuantisePlan& plan) {
  if (!plan.formats) return module;
  Weights weights(module);
  module.main = rewrite(module.main, Quantiser(module, plan, *plan.formats, weights));
  module.weight_notes = weights.notes();
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
