#include "frontend/onnx/find_norms.h"

#include "graph/builder.h"
#include "graph/formulas.h"

namespace flambeau::onnx {
namespace {

/// The value that `e` reads at the coordinates of `shape`, repeated along its axes of size one.
std::optional<Value> read_in_place(const Expr& e, const Shape& shape) {
  if (e.kind() != Kind::Load) return std::nullopt;
  const Value x(e.arg(0));
  return x.rank() == std::ssize(shape) && e == x(coordinates(shape)) ? std::optional(x)
                                                                     : std::nullopt;
}

class NormMatcher {
 public:
  explicit NormMatcher(const Builder& b) : b_(b) {}

  /// The norm and its operand, if `y` is one.
  std::optional<std::pair<LayerNorm, Value>> match(const Tensor& y) const {
    const Expr& e = y.element();
    for (const size_t side : {0, 1}) {
      if (e.kind() != Kind::Mul && (e.kind() != Kind::Div || side == 1)) break;
      const std::optional<Value> offsets = read_in_place(e.arg(side), y.shape());
      const Expr other = formula(e.arg(1 - side));
      const bool is_inverse = other.kind() == Kind::Div && other.arg(0).as_real() == 1;
      if (!offsets || offsets->shape() != y.shape() || is_inverse != (e.kind() == Kind::Mul)) {
        continue;
      }
      if (auto found = over_deviation(*offsets, is_inverse ? formula(other.arg(1)) : other)) {
        return found;
      }
    }
    return std::nullopt;
  }

 private:
  /// What a load reads, if a map computes that.
  Expr formula(const Expr& e) const {
    const Node* node = e.kind() == Kind::Load ? b_.producer(Value(e.arg(0))) : nullptr;
    return node != nullptr && node->is<Map>() ? formula_of(*node)(part(e.args(), 1)) : e;
  }

  struct Mean {
    Value of;
    Ints axes;
  };

  /// Whether `read` is the mean over some axes of a tensor of this shape, at that tensor's
  /// coordinates.
  std::optional<Mean> mean_behind(const Expr& read, const Shape& shape) const {
    const Expr e = formula(read);
    const Exprs sums = nodes_of(e, Kind::Reduce), loads = nodes_of(e, Kind::Load);
    if (sums.size() != 1 || loads.size() != 1 || Value(loads[0].arg(0)).shape() != shape) {
      return std::nullopt;
    }
    Mean found{Value(loads[0].arg(0)), {}};
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      if (contains(counters_of(sums[0]), loads[0].arg(1 + axis))) found.axes.push_back(axis);
    }
    // Each reduction has counters of its own, so the two are compared with the same ones.
    const Expr expected = mean(found.of, found.axes)(coordinates(shape));
    const Exprs theirs = nodes_of(expected, Kind::Reduce);
    if (theirs.size() != 1 ||
        extents_of(counters_of(theirs[0])) != extents_of(counters_of(sums[0]))) {
      return std::nullopt;
    }
    const Expr body = substitute(theirs[0].arg(0), counters_of(theirs[0]), counters_of(sums[0]));
    const bool is_same = body == sums[0].arg(0) && combiner_of(sums[0]) == Combiner::Sum &&
                         substitute(expected, {{theirs[0], sums[0]}}) == e;
    return is_same ? std::optional(found) : std::nullopt;
  }

  std::optional<std::pair<LayerNorm, Value>> over_deviation(const Value& offsets,
                                                            const Expr& deviation) const {
    if (deviation.kind() != Kind::Sqrt) return std::nullopt;
    const Expr sum = formula(deviation.arg(0));
    const std::optional<double> epsilon =
        sum.kind() == Kind::Add ? sum.arg(1).as_real() : std::nullopt;
    const std::optional<Mean> variance =
        epsilon ? mean_behind(sum.arg(0), offsets.shape()) : std::nullopt;
    if (!variance || !epsilon ||
        formula(variance->of.element()) != offsets.element() * offsets.element()) {
      return std::nullopt;
    }
    // Over the pixels of an image, the pieces read memory in order, whatever its layout.
    if (variance->axes.size() != 1) return std::nullopt;
    const Expr difference = formula(offsets.element());
    const std::optional<Mean> centre = difference.kind() == Kind::Sub
                                           ? mean_behind(difference.arg(1), offsets.shape())
                                           : std::nullopt;
    const bool is_centred =
        centre && centre->axes == variance->axes && centre->of.element() == difference.arg(0);
    return std::pair(LayerNorm{variance->axes, *epsilon, is_centred},
                     is_centred ? centre->of : offsets);
  }

  const Builder& b_;
};

/// The operand, if `node` does nothing but reshape it.
std::optional<Value> reshaped_by(const Node* node) {
  if (node == nullptr || !node->is<Map>() || node->inputs.size() != 1) return std::nullopt;
  const Value& x = node->inputs[0];
  const Shape& shape = node->output().shape();
  const bool is_reshape = element_count(x.shape()) == element_count(shape) &&
                          formula_of(*node).element() == reshape(x, shape).element();
  return is_reshape ? std::optional(x) : std::nullopt;
}

/// Finds an instance norm between two reshapes, of which the first makes each group one channel.
std::optional<Value> group_norm_behind(Builder& b, const Node& node) {
  const std::optional<Value> normal = reshaped_by(&node);
  const Node* norm = normal ? b.producer(*normal) : nullptr;
  const auto* op = norm != nullptr ? norm->as<GroupNorm>() : nullptr;
  if (op == nullptr) return std::nullopt;
  const Value grouped = norm->inputs[Norm::kData];
  const std::optional<Value> x = reshaped_by(b.producer(grouped));
  if (!x || x->rank() < 3 || x->shape() != node.output().shape() || x->size(0) != grouped.size(0) ||
      grouped.size(1) != op->groups) {
    return std::nullopt;
  }
  const int64_t channels = x->size(1).as_int().value_or(0), members = channels / op->groups;
  if (channels == 0 || channels % op->groups != 0) return std::nullopt;
  const GroupNorm whole{op->groups, 1, sequence(2, x->rank()), op->epsilon};
  const Tensors affine = mapped(part(norm->inputs, 1), [&](const Value& for_group) -> Tensor {
    const auto for_channel = [&](const Index& i) { return for_group({i[0] / members}); };
    return b.emit(Copy(), {compute({channels}, for_channel)});
  });
  return b.emit(whole, joined(Tensors{*x}, affine));
}

}  // namespace

Function find_norms(const Function& function) {
  return rewrite(function, [](Builder& b, const Node& node) -> std::optional<Values> {
    if (const std::optional<Value> y = group_norm_behind(b, node)) return Values{*y};
    if (!node.is<Map>() || node.inputs.size() != 2) return std::nullopt;
    const auto found = NormMatcher(b).match(formula_of(node));
    return found ? std::optional(Values{b.emit(found->first, {found->second})}) : std::nullopt;
  });
}

}  // namespace flambeau::onnx
