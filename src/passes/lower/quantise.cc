// Weight-only quantisation: constant matrices are stored as integers, and the activations that they
// multiply are quantised on each call, so nothing needs calibrating.
#include <cstring>
#include "expr/traverse.h"
#include "graph/builder.h"
#include "graph/formulas.h"
#include "loops/views.h"
#include "passes/lower/contractions.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// A smaller table saves too little to be worth its error.
constexpr int64_t kSmallestTable = int64_t{1} << 20;

/// As an export and as flambeau.nn name the operator.
constexpr std::array<std::string_view, 2> kLookups{"aten.embedding.default", "embedding"};

/// Whether the node is an embedding's lookup in `table`. Any other gather may be of a mask or of
/// angles, whose small values matter beside their large ones.
bool is_looked_up(const Node& node, const Value& table) {
  if (!node.is<Map>() || !node.origin || !contains(kLookups, node.origin->op)) return false;
  return std::ranges::any_of(reads_of(formula_of(node), table), [](const Expr& read) {
    return !nodes_of(read.arg(1), Kind::Load).empty();
  });
}

/// Infinities and NaN have every bit of their exponent set.
template <class Bits>
bool has_all_of(std::string_view data, Bits exponent) {
  bool found = false;
  for (size_t at = 0; at < data.size(); at += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, data.data() + at, sizeof(Bits));
    found |= (bits & exponent) == exponent;
  }
  return found;
}

bool is_finite(const Constant& constant) {
  const std::string_view data = constant.data.view;
  switch (constant.value.dtype()) {
    case DType::F16: return !has_all_of<uint16_t>(data, 0x7C00);
    case DType::BF16: return !has_all_of<uint16_t>(data, 0x7F80);
    case DType::F32: return !has_all_of<uint32_t>(data, 0x7F800000);
    case DType::F64: return !has_all_of<uint64_t>(data, 0x7FF0000000000000);
    default: return true;
  }
}

/// The stored constants that pass `test`, and what `prepare` makes of such constants alone.
ValueSet constants_where(const Module& module, const std::function<bool(const Constant&)>& test) {
  ValueSet found;
  for (const Constant& constant : module.constants) {
    if (test(constant)) found.insert(constant.value);
    constant.data.evict();
  }
  for (const Node& node : module.prepare.nodes) {
    const auto is_found = [&](const Value& input) { return found.contains(input); };
    if (!node.inputs.empty() && std::ranges::all_of(node.inputs, is_found)) {
      found.insert(node.output());
    }
  }
  return found;
}

class Quantiser {
 public:
  Quantiser(const Module& module, const NumberFormat& format) : format_(format) {
    const ValueSet finite = constants_where(module, is_finite);
    const ValueSet learned = constants_where(module, &Constant::is_learned);
    for (const Value& value : constants_of(module)) {
      if (value.rank() == 2 && widened(value.dtype()) == DType::F32 &&
          !element_count(value.shape()).is(0) && finite.contains(value)) {
        matrices_.insert(value);
      }
    }
    for (const Node& node : module.main.nodes) {
      for (const Value& input : node.inputs) {
        if (suits(input, true, table_format_) && learned.contains(input) &&
            is_looked_up(node, input)) {
          tables_.insert(input);
        }
      }
      if (node.is<Matmul>() && node.as<Matmul>()->transposed) {
        multiplied_.insert(node.inputs[Matmul::kRight]);
      }
    }
  }

  std::optional<Values> operator()(Builder& b, const Node& node) {
    if (const auto* matmul = node.as<Matmul>()) {
      const Value& weight = node.inputs[Matmul::kRight];
      const NumberFormat& format = tables_.contains(weight) ? table_format_ : format_;
      if (!suits(weight, matmul->transposed, format)) return std::nullopt;
      const Tensor lines = matmul->transposed ? Tensor(weight) : transpose(weight, 0, 1);
      const QuantiseRows rows{&number_format(format.activations)};
      const Tensors left = tensors_of(b.emit_all(rows, {node.inputs[Matmul::kLeft]}));
      const Contraction op{lines.size(0), {rows.format}, {&format}};
      // A GPU reads quantised weights from panels too.
      return Values{emit_contraction(b, op, left, parts_of(b, format, lines), /*packs=*/true)};
    }
    const auto is_table = [&](const Value& value) {
      return tables_.contains(value) && (multiplied_.contains(value) ||
                                         proved(element_count(value.shape()) >= kSmallestTable));
    };
    if (!node.is<Map>() || std::ranges::none_of(node.inputs, is_table)) return std::nullopt;
    const Tensors operands = mapped(node.inputs, [&](const Value& value) -> Tensor {
      if (!is_table(value)) return value;
      const Encoded table({&table_format_}, parts_of(b, table_format_, value), value.size(0));
      return cast(value.dtype(), table.decoded());
    });
    return Values{b.emit(define(node.op, operands))};
  }

 private:
  /// A weight is quantised once for all its uses, so that a tied table can share its packed copy.
  Tensors parts_of(Builder& b, const NumberFormat& format, const Tensor& lines) {
    Values& parts = parts_[lines.element()];
    const bool is_in_scope = !parts.empty() && b.producer(parts[0]) != nullptr;
    if (!is_in_scope) {
      const Value scales = b.emit(weight_scales(format, lines));
      parts = {b.emit(weight_words(format, lines, scales)), scales};
    }
    return tensors_of(parts);
  }

  bool suits(const Value& weight, bool transposed, const NumberFormat& format) const {
    return matrices_.contains(weight) && (weight.size(transposed ? 1 : 0) % format.block).is(0);
  }

  const NumberFormat& format_;
  const NumberFormat& table_format_ = number_format("int8");
  ValueSet matrices_, tables_, multiplied_;
  std::unordered_map<Expr, Values> parts_;  ///< By the formula of the lines.
};

}  // namespace

Module quantise_weights(Module module, const NumberFormat& format) {
  module.main = rewrite(module.main, Quantiser(module, format));
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
