// Quantisation on request: constant weights are stored as integers, and the activations that they
// multiply are quantised on each call.
#include "expr/traverse.h"
#include "graph/formulas.h"
#include "loops/views.h"
#include "passes/lower/contractions.h"
#include "passes/lower/winograd.h"
#include "passes/passes.h"
#include "passes/quantise/layer.h"
#include "passes/quantise/rounding.h"
#include "passes/quantise/weights.h"

namespace flambeau {
namespace {

/// A smaller table saves too little to be worth its error.
constexpr int64_t kSmallestTable = int64_t{1} << 20;

/// As an export and as flambeau.nn name the operator.
constexpr std::array<std::string_view, 2> kLookups{"aten.embedding.default", "embedding"};

constexpr const char* kTooFewChannels = "it has fewer than 16 input channels";
static_assert(kPanelWidth == 16);

class Quantiser {
 public:
  Quantiser(const Module& module, const QuantisePlan& plan, Weights& weights)
      : plan_(plan), weights_(weights), discretised_(discretised_values(module.main)) {
    for (const Value& value : constants_of(module)) prepared_.insert(value);
    for (const Constant& constant : module.constants) {
      if (constant.is_multiplied) multiplied_.insert(constant.value);
    }
    study(module.main);
  }

  std::optional<Values> operator()(Builder& b, const Node& node) {
    const std::optional<Value> weight = rounded_operand(node);
    if (!weight || !weights_.has(*weight) || !is_float(weight->dtype())) return std::nullopt;
    if (const std::string reason = reason_to_leave(node, *weight); !reason.empty()) {
      weights_.note(*weight, std::string(long_name(weight->dtype())), reason);
      return std::nullopt;
    }
    if (node.is<GroupedMatmul>()) return Values{multiply_groups(b, node, *weight)};
    return Values{node.is<Map>() ? look_up(b, node, *weight) : multiply(b, node, *weight)};
  }

 private:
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
    // A mask, a table of sines or a bank of filters has small values that matter beside large ones.
    if (weights_.all_sources(
            weight, [](const Constant& c) { return !c.is_learned || is_filter_bank(c); })) {
      return "it is fixed, and not learned";
    }
    if (node.is<Map>()) {
      if (!multiplied_.contains(weight) && proved(element_count(weight.shape()) < kSmallestTable)) {
        return "it is a small table";
      }
      if (weight.type().bytes().is(0)) return "it is empty";
    } else if (node.is<GroupedMatmul>()) {
      if (weight.type().bytes().is(0) || node.output().type().bytes().is(0)) {
        return "the product is empty";
      }
      if (proved(weight.size(1) < kPanelWidth)) return kTooFewChannels;
    } else if (std::string reason = Layer::unsuited(node); !reason.empty()) {
      return reason;
    } else if (Layer::of(node).channels() < kPanelWidth) {
      return kTooFewChannels;
    }
    return weights_.all_sources(weight, is_finite) ? "" : "it has an infinity or a NaN";
  }

  /// A table's errors are not averaged over a sum, so it gets at least eight bits.
  FormatPair formats_of(const Value& weight) const {
    const bool is_coarse = tables_.contains(weight) && plan_.formats.weights->bits() < 8;
    return is_coarse ? formats_for("int8", {}) : plan_.formats;
  }

  /// A weight is rounded once for all its uses, so that a tied table can share its packed copy.
  Tensors packed_parts(Builder& b, const Encoding& encoding, const Im2col& im2col,
                       const Tensor& weight) {
    Values& parts = packed_[im2col.columns(weight).element()];
    if (parts.empty() || b.producer(parts[0]) == nullptr) {
      Tensors made = round_weights(b, encoding, weight);
      made[0] = encoding.format->encode(made[0], weight.rank() - 1);
      parts = mapped(made, [&](const Tensor& x) { return b.emit(im2col.columns(x)); });
    }
    return tensors_of(parts);
  }

  Value multiply(Builder& b, const Node& node, const Value& weight) {
    const Layer layer = Layer::of(node);
    if (const int64_t side = side_for(node, layer)) return by_winograd(b, side, layer, weight);
    const auto [left, right] = encodings_for(formats_of(weight), layer.channels());
    weights_.note(weight, describe(right));
    const Tensors rows = mapped(quantise_activations(b, left, layer.data, layer.channels()),
                                [&](const Tensor& x) { return layer.im2col.rows(b, x); });
    const Tensors columns = packed_parts(b, right, layer.im2col, layer.weight);
    return layer.finish(b, layer.multiply(b, left, rows, right, columns));
  }

  Value multiply_groups(Builder& b, const Node& node, const Value& weight) {
    const int64_t depth = constant(weight.size(1));
    const auto [left, right] = encodings_for(formats_of(weight), depth);
    weights_.note(weight, describe(right));
    Tensors columns = round_weights(b, right, transpose(weight, 1, 2));
    columns[0] = right.format->encode(columns[0], 2);
    const Tensors rows = quantise_activations(b, left, node.inputs[GroupedMatmul::kLeft], depth);
    return emit_contraction(b, {weight.size(2), left, right}, rows, columns,
                            /*packs=*/true, {node.inputs[GroupedMatmul::kEnds]});
  }

  /// Winograd's method, in float32, may save more than integers do.
  int64_t side_for(const Node& node, const Layer& layer) const {
    constexpr double kCostOfFilter = 6;
    if (plan_.cost_of_product == 0 || discretised_.contains(node.output())) return 0;
    return winograd_side(layer.im2col.conv(), node.inputs[Conv::kWeight], layer.im2col.pixels(),
                         {kCostOfFilter, plan_.cost_of_product});
  }

  Value by_winograd(Builder& b, int64_t side, const Layer& layer, const Value& weight) {
    // Bytes for bytes are rotated, which floats have no use for.
    const FormatPair formats =
        plan_.formats.activations->bits() == 8 ? formats_for("int8", {}) : plan_.formats;
    const Encoding encoding = encodings_for(formats, layer.channels()).second;
    weights_.note(weight, describe(encoding));
    const Tensor taps = transpose(reshape(layer.weight, {weight.size(0), 9, weight.size(1)}), 0, 1);
    Tensors parts = round_weights(b, encoding, taps);
    parts[0] = encoding.format->encode(parts[0], 2);
    const WinogradWindows op{side, layer.im2col.conv().padding};
    return layer.finish(b, emit_compact_winograd(b, op, layer.data, weight, encoding, parts));
  }

  Value look_up(Builder& b, const Node& node, const Value& table) {
    const Encoding encoding = encodings_for(formats_of(table), constant(table.size(1))).second;
    weights_.note(table, describe(encoding));
    const Tensors parts =
        multiplied_.contains(table)
            ? mapped(packed_parts(b, encoding, {Conv(), table.shape(), table.shape()}, table),
                     [](const Tensor& x) { return squeeze(x, {0}); })
            : round_weights(b, encoding, table);
    const Tensor restored = cast(table.dtype(), restore_weights(encoding, parts, table.shape()));
    return b.emit(define(node.op, mapped(node.inputs, [&](const Value& x) -> Tensor {
                           return x == table ? restored : Tensor(x);
                         })));
  }

  const QuantisePlan& plan_;
  Weights& weights_;
  ValueSet discretised_, prepared_, tables_, multiplied_;
  std::unordered_map<Expr, Values> packed_;  ///< By the formula of the columns.
};

}  // namespace

// Any gather but an embedding's may be of a mask or of angles, whose small values matter beside
// their large ones.
std::optional<Value> rounded_operand(const Node& node) {
  if (node.is<GroupedMatmul>()) return node.inputs[GroupedMatmul::kRight];
  if (!node.is<Map>()) return Layer::weight_of(node);
  if (!node.origin || !contains(kLookups, node.origin->op)) return std::nullopt;
  for (const Value& table : node.inputs) {
    for (const Expr& read : reads_of(formula_of(node), table)) {
      if (table.rank() == 2 && !nodes_of(read.arg(1), Kind::Load).empty()) return table;
    }
  }
  return std::nullopt;
}

Module quantise_weights(Module module, const QuantisePlan& plan) {
  Weights weights(module);
  module.main = rewrite(module.main, Quantiser(module, plan, weights));
  module.weight_notes = weights.notes();
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
