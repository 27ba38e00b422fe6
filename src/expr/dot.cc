#include "expr/dot.h"

#include "base/error.h"

namespace flambeau {

// The node's value holds the two types, in a byte each.
Expr dot(DotTypes types, const Expr& left, const Expr& right, const Expr& sum) {
  const auto is_byte = [](DType type) { return type == DType::U8 || type == DType::I8; };
  const bool is_pair =
      types.left == types.right && (types.left == DType::I16 || types.left == DType::BF16);
  require(is_pair || (is_byte(types.left) && is_byte(types.right)), "dot cannot multiply ",
          types.left, " by ", types.right);
  require(left.type() == DType::I32 && right.type() == DType::I32 && sum.type() == types.sum(),
          "dot takes two int32s, and a sum of ", types.sum());
  return Expr(
      ExprNode{.kind = Kind::Dot,
               .type = sum.type(),
               .args = {left, right, sum},
               .value = static_cast<int64_t>(types.left) << 8 | static_cast<int64_t>(types.right)});
}

DotTypes types_of_dot(const Expr& e) {
  return {static_cast<DType>(e->value >> 8), static_cast<DType>(e->value & 0xFF)};
}

Expr element_of_word(DType type, const Expr& word, const Expr& position) {
  const Expr bits = word >> cast(DType::I32, position * 8 * size_of(type));
  return type == DType::BF16 ? bitcast(DType::F32, bits << 16) : cast(DType::I32, cast(type, bits));
}

// The highest element comes first, as it does in x86's instruction for bfloat16.
Expr imitate_dot(const Expr& e) {
  const DotTypes types = types_of_dot(e);
  Expr sum = e.arg(2);
  for (int64_t k = types.elements() - 1; k >= 0; --k) {
    const Expr product =
        element_of_word(types.left, e.arg(0), k) * element_of_word(types.right, e.arg(1), k);
    sum = combine(Combiner::Sum, sum, product);
  }
  return sum;
}

}  // namespace flambeau
