// One immutable expression tree for sizes, loop indices and scalar maths.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "expr/interval.h"

namespace flambeau {

enum class Kind : uint8_t {
  Const,
  Var,     ///< A size symbol, a named value, or a loop counter, whose one argument is its extent.
  Buffer,  ///< Names memory. Its type is that of the elements; in a graph, its arguments are its
           ///< shape.
  Load,    ///< buffer, index...
  Reduce,  ///< body, counter...
  Call,    ///< A function of abi/math_library.h.
  Cast,
  Bitcast,
  Select,  ///< condition, then, else. Both sides may be evaluated.
  Guard,   ///< A select that reads memory only for the side that it takes.
  Add,     ///< Over indices, Add and Mul take any number of operands.
  Sub,
  Mul,
  Div,  ///< Over integers, Div and Mod are floor_div and floor_mod. An index over zero is any
        ///< index.
  Mod,
  Min,  ///< Min and Max keep NaN.
  Max,
  Eq,
  Lt,
  Le,
  And,
  Or,
  Xor,
  Not,
  Shl,  ///< A shift by a negative or too wide count shifts every bit out.
  Shr,
  Neg,
  Abs,
  Floor,
  Ceil,
  Trunc,
  Round,  ///< Ties go to even.
  Sqrt,
  Fma,
  Dot,  ///< These four work on words of narrow elements: see expr/dot.h.
  MulHigh,
  Lookup,
  Word,
  /// Makes a complex number from two parts. Every complex expression is a Complex or a Load: see
  /// expr/complex.h.
  Complex,
  Real,  ///< These two are the parts of a complex Load.
  Imag,
};

/// How a reduction, scan or scatter joins two values.
enum class Combiner : uint8_t { Sum, Product, Min, Max };

struct ExprNode;

/// Equal expressions share one node, so `==` is structural and takes constant time; `eq` builds a
/// comparison. Every constructor simplifies: index arithmetic comes out as a sorted sum of
/// products, and an index comparison that can be proved comes out as a constant.
class Expr {
 public:
  Expr() : Expr(0) {}
  /// A literal. In arithmetic it takes the type of the other operand.
  template <class T>
    requires std::is_arithmetic_v<T>
  Expr(T value)  // NOLINT(google-explicit-constructor)
      : Expr(literal(static_cast<Wide<T>>(value))) {}
  /// Finds or creates the shared node with exactly these contents, without simplifying.
  explicit Expr(ExprNode contents);

  const ExprNode* operator->() const { return node_.get(); }
  const ExprNode& operator*() const { return *node_; }
  bool operator==(const Expr& other) const { return node_ == other.node_; }

  Kind kind() const;
  DType type() const;
  const std::vector<Expr>& args() const;
  const Expr& arg(size_t i) const { return args()[i]; }

  std::optional<int64_t> as_int() const;  ///< Of a constant that is not floating.
  std::optional<double> as_real() const;  ///< Of any constant.
  bool is(int64_t value) const { return as_int() == value; }

  bool is_counter() const { return kind() == Kind::Var && !args().empty(); }
  const Expr& extent() const { return arg(0); }

 private:
  template <class T>
  using Wide = std::conditional_t<std::same_as<T, bool>, bool,
                                  std::conditional_t<std::integral<T>, int64_t, double>>;
  static Expr literal(bool value);
  static Expr literal(int64_t value);
  static Expr literal(double value);

  std::shared_ptr<const ExprNode> node_;
};

using Exprs = std::vector<Expr>;

struct ExprNode {
  Kind kind = Kind::Const;
  DType type = DType::Index;
  Exprs args = {};
  /// A constant's value (a double's bits), a variable's or buffer's id, a Combiner, or the element
  /// types of a Dot.
  int64_t value = 0;
  std::string name = {};             ///< Of a variable, buffer or called function.
  Interval range = {};               ///< Of an index. Given for a symbol, and derived for all else.
  std::optional<int64_t> hint = {};  ///< Of a size symbol: its value in the export's example.
  std::string label = {};            ///< Of a size symbol: what messages call it, if not `name`.

  // Computed when the node is interned.
  size_t hash = 0;
  uint64_t mentions = 0;  ///< One bit for each variable and buffer inside; bits may collide.
  int64_t newest = 0;     ///< The highest id of any variable or buffer inside.
  int64_t depth = 0;
};

inline Kind Expr::kind() const { return node_->kind; }
inline DType Expr::type() const { return node_->type; }
inline const Exprs& Expr::args() const { return node_->args; }

/// A total order that is the same on every run. Variables sort in order of creation.
struct ExprOrder {
  bool operator()(const Expr& a, const Expr& b) const;
};

// Leaves. Each call makes a distinct leaf with a new id, even if the name is the same.

Expr symbol(std::string name, Interval range = {0, Interval::kMax},
            std::optional<int64_t> hint = {}, std::string label = {});
Expr variable(std::string name, DType type);
/// A loop variable: an index in [0, extent).
Expr counter(std::string name, const Expr& extent);
Expr buffer(std::string name, DType type, Exprs shape = {});

// Placeholders. The same arguments give the same node.

/// The coordinate along one axis of the tensor being defined: `i0`, `i1`, ...
Expr coordinate(int64_t axis, const Expr& extent);
/// An operand of the tensor being defined: `a0`, `a1`, ...
Expr operand(int64_t position, DType type);
/// The axis of a coordinate, or the position of an operand.
std::optional<int64_t> placeholder_position(const Expr& e);

// Operations. They throw an Error if an operand has the wrong type.

/// Any operation whose type follows from its operands.
Expr make(Kind kind, Exprs args);
/// `e` with other arguments.
Expr rebuild(const Expr& e, Exprs args);

/// Integers wrap. A float is first truncated to int32 (int64 if that is the target type), as on
/// x86: NaN and out-of-range values give the lowest integer. To go from complex to real, use
/// `real`.
Expr cast(DType type, const Expr& e);
Expr bitcast(DType type, const Expr& e);
Expr load(const Expr& memory, const Exprs& index);
Expr call(std::string_view function, Exprs args);
Expr reduce(Combiner combiner, const Exprs& counters, const Expr& body);
Expr combine(Combiner combiner, const Expr& a, const Expr& b);
Expr identity(Combiner combiner, DType type);
inline Combiner combiner_of(const Expr& reduction) {
  return static_cast<Combiner>(reduction->value);
}
inline Exprs counters_of(const Expr& reduction) {
  return {reduction.args().begin() + 1, reduction.args().end()};
}

inline Expr operator+(const Expr& a, const Expr& b) { return make(Kind::Add, {a, b}); }
inline Expr operator-(const Expr& a, const Expr& b) { return make(Kind::Sub, {a, b}); }
inline Expr operator*(const Expr& a, const Expr& b) { return make(Kind::Mul, {a, b}); }
inline Expr operator/(const Expr& a, const Expr& b) { return make(Kind::Div, {a, b}); }
inline Expr operator%(const Expr& a, const Expr& b) { return make(Kind::Mod, {a, b}); }
inline Expr operator-(const Expr& a) { return make(Kind::Neg, {a}); }
inline Expr operator!(const Expr& a) { return make(Kind::Not, {a}); }
inline Expr operator&&(const Expr& a, const Expr& b) { return make(Kind::And, {a, b}); }
inline Expr operator||(const Expr& a, const Expr& b) { return make(Kind::Or, {a, b}); }
inline Expr operator&(const Expr& a, const Expr& b) { return make(Kind::And, {a, b}); }
inline Expr operator|(const Expr& a, const Expr& b) { return make(Kind::Or, {a, b}); }
inline Expr operator^(const Expr& a, const Expr& b) { return make(Kind::Xor, {a, b}); }
inline Expr operator<<(const Expr& a, const Expr& b) { return make(Kind::Shl, {a, b}); }
inline Expr operator>>(const Expr& a, const Expr& b) { return make(Kind::Shr, {a, b}); }
inline Expr operator<(const Expr& a, const Expr& b) { return make(Kind::Lt, {a, b}); }
inline Expr operator<=(const Expr& a, const Expr& b) { return make(Kind::Le, {a, b}); }
inline Expr operator>(const Expr& a, const Expr& b) { return b < a; }
inline Expr operator>=(const Expr& a, const Expr& b) { return b <= a; }
inline Expr eq(const Expr& a, const Expr& b) { return make(Kind::Eq, {a, b}); }
inline Expr ne(const Expr& a, const Expr& b) { return !eq(a, b); }
inline Expr min(const Expr& a, const Expr& b) { return make(Kind::Min, {a, b}); }
inline Expr max(const Expr& a, const Expr& b) { return make(Kind::Max, {a, b}); }
inline Expr clamp(const Expr& x, const Expr& lo, const Expr& hi) { return min(max(x, lo), hi); }
inline Expr ceil_div(const Expr& a, const Expr& b) { return (a + b - 1) / b; }
inline Expr abs(const Expr& a) { return make(Kind::Abs, {a}); }
inline Expr floor(const Expr& a) { return make(Kind::Floor, {a}); }
inline Expr ceil(const Expr& a) { return make(Kind::Ceil, {a}); }
inline Expr trunc(const Expr& a) { return make(Kind::Trunc, {a}); }
inline Expr round(const Expr& a) { return make(Kind::Round, {a}); }
inline Expr sqrt(const Expr& a) { return make(Kind::Sqrt, {a}); }
inline Expr complex(const Expr& re, const Expr& im) { return make(Kind::Complex, {re, im}); }
/// These three take real numbers too.
inline Expr real(const Expr& z) { return is_complex(z.type()) ? make(Kind::Real, {z}) : z; }
inline Expr imag(const Expr& z) {
  return is_complex(z.type()) ? make(Kind::Imag, {z}) : cast(z.type(), 0);
}
inline Expr conj(const Expr& z) { return is_complex(z.type()) ? complex(real(z), -imag(z)) : z; }
inline Expr exp(const Expr& a) { return call("exp", {a}); }
inline Expr log(const Expr& a) { return call("log", {a}); }
inline Expr is_nan(const Expr& a) { return ne(a, a); }
inline Expr widen(const Expr& a) { return cast(widened(a.type()), a); }
inline Expr fma(const Expr& a, const Expr& b, const Expr& c) { return make(Kind::Fma, {a, b, c}); }
inline Expr select(const Expr& condition, const Expr& yes, const Expr& no) {
  return make(Kind::Select, {condition, yes, no});
}
inline Expr guard(const Expr& condition, const Expr& yes, const Expr& no) {
  return make(Kind::Guard, {condition, yes, no});
}
inline Expr in_range(const Expr& i, const Expr& extent) { return 0 <= i && i < extent; }

/// Whether the condition is known to hold. False means only that it was not proved.
inline bool proved(const Expr& condition) { return condition.is(1); }
/// Whether the condition is known to fail.
inline bool refuted(const Expr& condition) { return condition.is(0); }

std::ostream& operator<<(std::ostream& out, const Expr& e);

}  // namespace flambeau

template <>
struct std::hash<flambeau::Expr> {
  size_t operator()(const flambeau::Expr& e) const noexcept { return e->hash; }
};
