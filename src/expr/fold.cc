// What each operation means, on constants.
#include <bit>
#include <cmath>

#include "abi/math_library.h"
#include "base/arithmetic.h"
#include "base/containers.h"
#include "expr/simplify.h"

namespace flambeau {
namespace {

Expr integer(DType type, uint64_t bits) {
  return Expr(ExprNode{.type = type, .value = wrap_to(type, static_cast<int64_t>(bits))});
}

Expr floating(DType type, double value) {
  return Expr(ExprNode{.type = type, .value = std::bit_cast<int64_t>(round_to(type, value))});
}

Expr fold_cast(DType type, const Expr& from) {
  const double value = from.as_real().value_or(0);
  if (type == DType::Bool) return value != 0;
  if (is_float(from.type())) {
    if (is_float(type)) return floating(type, value);
    const int64_t lowest = size_of(type) == 8 ? INT64_MIN : INT32_MIN;
    const bool fits = std::abs(value) < -static_cast<double>(lowest);
    return integer(type, fits ? static_cast<int64_t>(value) : lowest);
  }
  if (!is_float(type)) return integer(type, from->value);
  return floating(type, type == DType::F64 ? value : static_cast<float>(from->value));
}

std::optional<Expr> fold_integers(Kind kind, DType type, int64_t a, int64_t b) {
  const auto x = static_cast<uint64_t>(a), y = static_cast<uint64_t>(b);  // These wrap around.
  const bool shifts_out = y >= static_cast<uint64_t>(8 * size_of(type));
  switch (kind) {
    case Kind::Add: return integer(type, x + y);
    case Kind::Sub: return integer(type, x - y);
    case Kind::Mul: return integer(type, x * y);
    case Kind::Div: return integer(type, floor_div(a, b));
    case Kind::Mod: return integer(type, floor_mod(a, b));
    case Kind::Min: return integer(type, std::min(a, b));
    case Kind::Max: return integer(type, std::max(a, b));
    case Kind::Eq: return a == b;
    case Kind::Lt: return a < b;
    case Kind::Le: return a <= b;
    case Kind::And: return integer(type, x & y);
    case Kind::Or: return integer(type, x | y);
    case Kind::Xor: return integer(type, x ^ y);
    case Kind::Not: return integer(type, type == DType::Bool ? x ^ 1 : ~x);
    case Kind::Shl: return integer(type, shifts_out ? 0 : x << y);
    case Kind::Shr: return integer(type, a >> (shifts_out ? 63 : b));
    case Kind::Neg: return integer(type, 0 - x);
    case Kind::Abs: return integer(type, a < 0 ? 0 - x : x);
    default: return std::nullopt;
  }
}

// One float32 operation done in double and then rounded gives the float32 answer.
std::optional<Expr> fold_reals(Kind kind, DType type, double a, double b) {
  switch (kind) {
    case Kind::Add: return floating(type, a + b);
    case Kind::Sub: return floating(type, a - b);
    case Kind::Mul: return floating(type, a * b);
    case Kind::Div: return floating(type, a / b);
    case Kind::Min: return floating(type, b < a || std::isnan(b) ? b : a);
    case Kind::Max: return floating(type, b > a || std::isnan(b) ? b : a);
    case Kind::Eq: return a == b;
    case Kind::Lt: return a < b;
    case Kind::Le: return a <= b;
    case Kind::Neg: return floating(type, -a);
    case Kind::Abs: return floating(type, std::abs(a));
    case Kind::Floor: return floating(type, std::floor(a));
    case Kind::Ceil: return floating(type, std::ceil(a));
    case Kind::Trunc: return floating(type, std::trunc(a));
    case Kind::Round: return floating(type, std::nearbyint(a));
    case Kind::Sqrt: return floating(type, std::sqrt(a));
    default: return std::nullopt;
  }
}

}  // namespace

std::optional<Expr> evaluate_constant(const ExprNode& node) {
  // A uint64 of 2^63 or more would be mistaken for a negative number, so it is not folded.
  const auto is_known = [](const Expr& e) {
    return e.kind() == Kind::Const && (e.type() != DType::U64 || e->value >= 0);
  };
  if (!std::ranges::all_of(node.args, is_known)) return std::nullopt;
  const Expr &a = node.args.front(), &b = node.args.back();
  if (node.kind == Kind::Cast) return fold_cast(node.type, a);
  if (!is_float(a.type())) return fold_integers(node.kind, a.type(), a->value, b->value);
  const double x = a.as_real().value_or(0), y = b.as_real().value_or(0);
  if (node.kind == Kind::Call) {
    return floating(node.type, find_math_function(node.name)->call(x, y));
  }
  return fold_reals(node.kind, a.type(), x, y);
}

}  // namespace flambeau
