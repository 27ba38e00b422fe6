// Finds attention that a model spells out: a matmul, any pointwise change to its scores, a softmax
// and another matmul. As one operator it never stores the scores.
#include "expr/traverse.h"
#include "graph/builder.h"
#include "graph/formulas.h"
#include "loops/views.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// Flash attention puts one query in each vector lane, so with fewer queries than this the two
/// matmuls are faster.
constexpr int64_t kFewestQueries = 8;

class Matcher {
 public:
  Matcher(Builder& b, const ByValue<int>& uses, const Node& last)
      : b_(b), uses_(uses), last_(last), shape_(four_axes(last.inputs[Matmul::kLeft].shape())) {}

  std::optional<Values> replacement() {
    const Node* softmax = sole_producer(last_.inputs[Matmul::kLeft]);
    while (softmax != nullptr && is_reshape(*softmax)) softmax = sole_producer(softmax->inputs[0]);
    if (softmax == nullptr || !softmax->is<Softmax>()) return std::nullopt;
    const Value& scores = softmax->inputs[0];
    if (*softmax->as<Softmax>() != Softmax{scores.rank() - 1} || scores.size(-1) != shape_[3]) {
      return std::nullopt;
    }
    const std::optional<Expr> score = score_in(scores);
    if (!score) return std::nullopt;

    operands_ = {by_position(first_->inputs[Matmul::kLeft], false),
                 by_position(first_->inputs[Matmul::kRight], !first_->as<Matmul>()->transposed),
                 by_position(last_.inputs[Matmul::kRight], last_.as<Matmul>()->transposed)};
    const Attention op{.scale = 1.0, .formula = over_operands(*score)};
    const auto or_empty_sum = [&](const Expr& e) { return select(eq(shape_[3], 0), 0, e); };
    const Tensor y = transform(transpose(b_.emit(op, operands_), 1, 2), or_empty_sum);
    return Values{b_.emit(reshape(y, last_.output().shape()))};
  }

 private:
  static Shape four_axes(const Shape& shape) {
    const Shape all = joined({1}, shape);
    const int64_t heads = std::ssize(all) - 3;
    return joined({element_count(part(all, 0, heads))}, part(all, heads));
  }

  Tensor by_position(const Tensor& x, bool transposed) const {
    const Tensor y = reshape(x, {shape_[0], shape_[1], x.size(-2), x.size(-1)});
    return permute(y, transposed ? Ints{0, 3, 1, 2} : Ints{0, 2, 1, 3});
  }

  const Node* sole_producer(const Value& value) const {
    return uses_.contains(value) && uses_.at(value) == 1 ? b_.producer(value) : nullptr;
  }

  /// The element of `x` that corresponds to the score at [batch, head, query, key].
  Expr in_place(const Tensor& x) const { return reshape(x, shape_).element(); }

  bool is_reshape(const Node& node) const {
    return node.is<Map>() && node.inputs.size() == 1 && has_all_scores(node.inputs[0]) &&
           in_place(formula_of(node)) == in_place(node.inputs[0]);
  }

  bool has_all_scores(const Value& x) const {
    return element_count(x.shape()) == element_count(shape_);
  }

  /// The score as a formula over the product of the first matmul, if there is such a matmul.
  std::optional<Expr> score_in(const Value& x) {
    const Node* node = sole_producer(x);
    if (node == nullptr || !has_all_scores(x) || x.dtype() != dtype()) return std::nullopt;
    if (node->is<Matmul>() && x.size(-2) == shape_[2] && x.size(-1) == shape_[3] &&
        node->inputs[Matmul::kRight].dtype() == dtype()) {
      first_ = node;
      return product();
    }
    if (!node->is<Map>()) return std::nullopt;
    const Tensor formula = reshape(formula_of(*node), shape_);
    // Moving a read out of a reduction or a guard could make it go out of bounds.
    for (const Kind kind : {Kind::Reduce, Kind::Guard}) {
      if (!nodes_of(formula.element(), kind).empty()) return std::nullopt;
    }
    for (const Value& input : node->inputs) {
      if (!has_all_scores(input) || reads_of(formula, input) != Exprs{in_place(input)}) continue;
      const std::optional<Expr> inner = score_in(input);
      if (!inner) continue;
      const Expr score = substitute(formula.element(), {{in_place(input), *inner}});
      const auto reads_by_score = [&](const Expr& read) {
        return read != product() && depends_on(read, product());
      };
      if (std::ranges::none_of(nodes_of(score, Kind::Load), reads_by_score)) return score;
    }
    return std::nullopt;
  }

  /// Each maximal subexpression that does not depend on the product becomes an operand.
  Expr over_operands(const Expr& e) {
    if (e == product() || e.kind() == Kind::Const) return e;
    if (!rewritten_.contains(e)) {
      if (depends_on(e, product())) {
        rewritten_.emplace(
            e, rebuild(e, mapped(e.args(), [&](const Expr& arg) { return over_operands(arg); })));
      } else {
        const Expr stored = e.type() == DType::Index ? cast(DType::I64, e) : e;
        rewritten_.emplace(
            e, cast(e.type(), Attention::placeholder(std::ssize(operands_), stored.type())));
        operands_.emplace_back(shape_, stored);
      }
    }
    return rewritten_.at(e);
  }

  DType dtype() const { return last_.inputs[Matmul::kLeft].dtype(); }
  Expr product() const { return Attention::placeholder(0, dtype()); }

  Builder& b_;
  const ByValue<int>& uses_;
  const Node& last_;
  Shape shape_;  ///< [batch, heads, queries, keys]
  const Node* first_ = nullptr;
  Tensors operands_;
  ExprMap rewritten_;
};

}  // namespace

Module find_attention(Module module) {
  const ByValue<int> uses = count_uses(module.main);
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    if (!node.is<Matmul>()) return std::nullopt;
    const Value& weights = node.inputs[Matmul::kLeft];
    // Half types are left alone, because the program rounds them between the steps.
    const bool suits = contains(std::array{DType::F32, DType::F64}, weights.dtype()) &&
                       node.inputs[Matmul::kRight].dtype() == weights.dtype() &&
                       !proved(weights.size(-2) < kFewestQueries) &&
                       !element_count(weights.shape()).is(0);
    return suits ? Matcher(b, uses, node).replacement() : std::nullopt;
  });
  return cse_and_dce(std::move(module));
}

}  // namespace flambeau
