#include <cstring>
#include "expr/traverse.h"
#include "graph/builder.h"
#include "graph/formulas.h"
#include "loops/views.h"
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
  Quantiser(const Module& module, int64_t bits) : bits_(bits) {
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
        if (suits(input, true) && learned.contains(input) && is_looked_up(node, input)) {
          tables_.insert(input);
        }
      }
      if (node.is<Matmul>() && node.as<Matmul>()->transposed)
        multiplied_.insert(node.inputs[Matmul::kRight]);
    }
  }

  // A weight that is used twice is quantised twice here; `cse_and_dce` then merges the two.
  std::optional<Values> operator()(Builder& b, const Node& node) const {
    if (const auto* matmul = node.as<Matmul>();
        matmul != nullptr && suits(node.inputs[Matmul::kRight], matmul->transposed)) {
      const Value& weight = node.inputs[Matmul::kRight];
      const WeightFormat format{tables_.contains(weight) ? 8 : bits_};
      const Tensor matrix = matmul->transposed ? Tensor(weight) : transpose(weight, 0, 1);
      const Value scales = b.emit(format.scales(matrix));
      return Values{b.emit(QuantisedMatmul{matrix.size(0), format.bits},
                           {b.emit(QuantiseRows(), {node.inputs[Matmul::kLeft]}),
                            format.words(matrix, scales), scales})};
    }
    const auto is_table = [&](const Value& value) {
      return tables_.contains(value) && (multiplied_.contains(value) ||
                                         proved(element_count(value.shape()) >= kSmallestTable));
    };
    if (!node.is<Map>() || std::ranges::none_of(node.inputs, is_table)) return std::nullopt;
    return Values{b.emit(define(node.op, mapped(node.inputs, [&](const Value& value) -> Tensor {
                                  if (!is_table(value)) return value;
                                  const WeightFormat format{8};
                                  const Value scales = b.emit(format.scales(value));
                                  return cast(value.dtype(),
                                              format.restore(b.emit(format.words(value, scales)),
                                                             scales, value.size(0)));
                                })))};
  }

 private:
  bool suits(const Value& weight, bool transposed) const {
    return matrices_.contains(weight) && (weight.size(transposed ? 1 : 0) % kGroupSize).is(0);
  }

  int64_t bits_;
  ValueSet matrices_, tables_, multiplied_;
};

}  // namespace

Module quantise_weights(Module module, int64_t bits) {
  module.main = rewrite(module.main, Quantiser(module, bits));
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
