// Turns large contractions into calls of cuBLASLt. Of its epilogues only the bias is used: its GELU
// is an approximation, and its ReLU does not promise to keep NaN.
#include "expr/traverse.h"
#include "graph/builder.h"
#include "graph/calls.h"
#include "graph/formulas.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// Below these sizes our own kernel is faster, since it fuses its operands' views and its whole
/// epilogue.
constexpr int64_t kFewestProducts = int64_t{1} << 24, kFewestRows = 16;

bool asks_for_tf32(const Contraction& op) { return op.left.format == &number_format("tf32"); }

/// Whether `operand` is a view that reads elements many times, as overlapping windows do. cuBLASLt
/// would need it materialised, whereas our own kernel gathers it on the fly.
bool is_larger_than_its_source(const Builder& b, const Value& operand) {
  const Node* view = b.producer(operand);
  if (view == nullptr || !view->is<Map>() || view->inputs.size() != 1) return false;
  const Expr element = formula_of(*view).element();
  const auto moves = [&](const Expr& i) { return i.is(0) || depends_on(element, i); };
  return element.kind() == Kind::Load && std::ranges::all_of(coordinates(operand.shape()), moves) &&
         guess(element_count(operand.shape())) > guess(element_count(view->inputs[0].shape()));
}

bool suits_library(const Builder& b, const Node& node) {
  if (!node.is<Contraction>() || node.as<Contraction>()->grouped) return false;
  const Contraction& op = *node.as<Contraction>();
  const Value& left = node.inputs[0];
  if (!is_float(left.dtype()) || left.dtype() != node.inputs[1].dtype() ||
      op.right.packing == Packing::Panels || !proved(left.size(-1) > 0) ||
      is_larger_than_its_source(b, left)) {
    return false;
  }
  return asks_for_tf32(op) ||
         (guess(left.size(-2)) >= kFewestRows &&
          guess(element_count(node.output().shape()) * left.size(-1)) >= kFewestProducts);
}

Value multiply(Builder& b, const Node& product, const Values& bias) {
  const Contraction& op = *product.as<Contraction>();
  const Value result(product.output().type());
  b.set_origin(product.origin);
  b.append(
      call_node<builtin::LibraryMatmul>({.left = product.inputs[Matmul::kLeft],
                                         .right = product.inputs[Matmul::kRight],
                                         .bias = bias,
                                         .is_transposed = op.right.packing == Packing::Rows ? 1 : 0,
                                         .format = std::string(op.left.format->name),
                                         .result = result}));
  return result;
}

class BiasFolder {
 public:
  BiasFolder(Builder& b, const ValueSet& shared) : b_(b), shared_(shared) {}

  /// If `node` adds a bias vector to each row of a product, possibly through views, replaces both
  /// with one cuBLASLt call.
  std::optional<Values> fold(const Node& node) {
    if (!node.is<Map>() || node.output().dtype() != DType::F32) return std::nullopt;
    const Expr sum = formula_of(node).element();
    if (sum.kind() != Kind::Add || sum.arg(1).kind() != Kind::Load) return std::nullopt;
    const Expr read = through_views(sum.arg(0));
    const Node* product = sole_source(read);
    const Value bias(sum.arg(1).arg(0));
    if (product == nullptr || !suits_library(b_, *product) ||
        product->inputs[0].dtype() != DType::F32 ||
        bias.shape() != Shape{product->output().size(-1)} ||
        sum.arg(1).arg(1) != read.args().back()) {
      return std::nullopt;
    }
    const Value biased = multiply(b_, *product, {bias});
    return Values{b_.emit(Tensor(node.output().shape(), biased(part(read.args(), 1))))};
  }

 private:
  /// The node whose result `e` reads, if nothing else does.
  const Node* sole_source(const Expr& e) const {
    if (e.kind() != Kind::Load || shared_.contains(Value(e.arg(0)))) return nullptr;
    return b_.producer(Value(e.arg(0)));
  }

  Expr through_views(const Expr& e) const {
    const Node* source = sole_source(e);
    if (source == nullptr || !source->is<Map>()) return e;
    return through_views(formula_of(*source)(part(e.args(), 1)));
  }

  Builder& b_;
  const ValueSet& shared_;
};

}  // namespace

Module use_cublas(Module module, Backend backend) {
  if (backend != Backend::Cuda) return module;
  ValueSet shared;
  for (const auto& [value, uses] : count_uses(module.main)) {
    if (uses > 1) shared.insert(value);
  }
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) {
    std::optional<Values> folded = BiasFolder(b, shared).fold(node);
    if (folded && shared.contains(node.output())) shared.insert(folded->at(0));
    return folded;
  });
  module.main = rewrite(module.main, [](Builder& b, const Node& node) -> std::optional<Values> {
    if (!suits_library(b, node)) return std::nullopt;
    return Values{multiply(b, node, {})};
  });
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
