// Quantisation on request: rounds constant weights to integers, and puts a Dequantise in their
// place.
#include "expr/traverse.h"
#include "graph/formulas.h"
#include "loops/views.h"
#include "passes/lower/layer.h"
#include "passes/lower/winograd.h"
#include "passes/passes.h"
#include "passes/quantise/channel_scales.h"
#include "passes/quantise/rounding.h"
#include "passes/quantise/weights.h"

namespace flambeau {
namespace {

/// Quantising an embedding table with fewer elements saves too little to be worth the error.
constexpr int64_t kSmallestTable = int64_t{1} << 20;

/// The node, with `replacement` for its weight.
Values with_weight(Builder& b, const Node& node, const Value& weight, const Tensor& replacement) {
  return {b.emit(node.op, mapped(node.inputs, [&](const Value& x) {
                   return x == weight ? replacement : Tensor(x);
                 }))};
}

/// A checkpoint's weight with the same values, for byte activations. Nothing if it has no such
/// form, or the target's instruction would saturate.
std::optional<Value> for_bytes(Builder& b, const Node& stored, const FormatPair& bytes) {
  Dequantise op = *stored.as<Dequantise>();
  Encoding& encoding = op.encoding;
  const Codes* codes = encoding.format->codes;
  if (codes == nullptr || encoding.format->element != DType::I16 || encoding.has_groups ||
      op.rotation != Rotation::None || !codes->fits(bytes.weights->element, bytes.weights->form)) {
    return std::nullopt;
  }
  encoding.format = codes->bits == 8 ? bytes.weights : &bytes.weights->storing(codes->name);
  if (encoding.block % encoding.format->elements_in_round() != 0) return std::nullopt;
  encoding.has_sums = bytes.activations->element == DType::U8;
  const Tensors parts = tensors_of(stored.inputs);
  if (!encoding.has_sums) return b.emit(op, parts);
  return b.emit(op, inserted(parts, position_of(encoding.parts(), Part::Sums),
                             sums_of_blocks(encoding, parts[0])));
}

class Quantiser {
 public:
  Quantiser(const Module& module, const QuantisePlan& plan, Weights& weights)
      : plan_(plan),
        weights_(weights),
        discretised_(discretised_values(module.main)),
        prepared_(constants_of(module)) {
    for (const Constant& constant : module.constants) {
      if (constant.is_multiplied) multiplied_.insert(constant.value);
    }
    study(module.main);
  }

  std::vector<QuantisableLayer> layers(const Function& function) const {
    std::vector<QuantisableLayer> found;
    for (const Node& node : function.nodes) {
      for (const Function& region : node.regions) {
        for (const QuantisableLayer& inner : layers(region)) {
          found.emplace_back(inner).is_nested = true;
        }
      }
      const std::optional<Value> weight = float_weight_of(node);
      if (weight && reason_to_leave(node, *weight).empty()) {
        found.push_back({node, *weight, tables_.contains(*weight)});
      }
    }
    return found;
  }

  std::optional<Values> operator()(Builder& b, const Node& node) {
    const std::optional<Value> weight = float_weight_of(node);
    if (!weight) return std::nullopt;
    if (const Node* stored = dequantise_behind(b, *weight)) {
      const bool asks = plan_.formats && plan_.formats->activations->bits() == 8;
      const std::optional<Value> narrow =
          asks && !plan_.keep.has(node) ? for_bytes(b, *stored, plan_.bytes) : std::nullopt;
      return narrow ? std::optional(with_weight(b, node, *weight, *narrow)) : std::nullopt;
    }
    const std::optional<Rounding> rounding = rounding_of(node);
    const std::string reason = reason_to_leave(node, *weight);
    if (!reason.empty() || !rounding) {
      weights_.note(*weight, std::string(long_name(weight->dtype())),
                    reason.empty() ? "no faster format is within max_error" : reason);
      return std::nullopt;
    }
    if (!rounding->formats.weights->is_integer()) return in_bfloat16(b, node, *weight);
    const Dequantise op = dequantise_for(formats_of(node, *weight, rounding->formats), *weight,
                                         node.is<Map>() ? 1 : Layer::depth_axis(node));
    weights_.note(*weight, describe(op.encoding));
    if (rounding->totals && op.rotation == Rotation::Fine &&
        has_totals_like(node, *rounding->totals)) {
      return Values{emit_weighted(b, node, op, *rounding->totals)};
    }
    return with_weight(b, node, *weight, round_once(b, op, *weight));
  }

 private:
  std::optional<Value> float_weight_of(const Node& node) const {
    const std::optional<Value> weight = rounded_operand(node);
    return weight && weights_.has(*weight) && is_float(weight->dtype()) ? weight : std::nullopt;
  }

  std::optional<Rounding> rounding_of(const Node& node) const {
    if (plan_.chosen && plan_.chosen->contains(node.output())) {
      return plan_.chosen->at(node.output());
    }
    return plan_.formats ? std::optional(Rounding{*plan_.formats}) : std::nullopt;
  }

  /// A convolution's bias is added afterwards, so that it is not rounded.
  Values in_bfloat16(Builder& b, const Node& node, const Value& weight) {
    weights_.note(weight, "bfloat16");
    const Layer layer = Layer::of(node);
    const Tensors halves{cast(DType::BF16, node.inputs[0]), cast(DType::BF16, weight)};
    const Value y = b.emit(node.op, joined(halves, layer.ends));
    return {layer.bias.empty() ? y : layer.finish(b, move_axis(y, 1, y.rank() - 1))};
  }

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

  FormatPair formats_of(const Node& node, const Value& weight, FormatPair formats) const {
    // An embedding table's errors are not averaged by a sum, so it gets at least eight bits.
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

std::vector<QuantisableLayer> quantisable_layers(const Module& module, const QuantisePlan& plan) {
  Weights weights(module);
  return Quantiser(module, plan, weights).layers(module.main);
}

Module quantise_weights(Module module, const QuantisePlan& plan) {
  if (!plan.formats && !plan.chosen) return module;
  Weights weights(module);
  module.main = rewrite(module.main, Quantiser(module, plan, weights));
  module.weight_notes = weights.notes();
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
