// How operations are spelled, for the printer, the parser and error messages.
#pragma once

#include <array>
#include <string_view>

#include "expr/expr.h"

namespace flambeau {

struct Syntax {
  Kind kind;
  std::string_view spelling;
  int arity;
  int precedence = 0;  ///< Of an infix operator; higher binds tighter. Zero for `name(args)`.
};

inline constexpr auto kSyntax = std::to_array<Syntax>({
    {Kind::Or, "|", 2, 1},         {Kind::Xor, "^", 2, 2},    {Kind::And, "&", 2, 3},
    {Kind::Eq, "==", 2, 4},        {Kind::Lt, "<", 2, 4},     {Kind::Le, "<=", 2, 4},
    {Kind::Shl, "<<", 2, 5},       {Kind::Shr, ">>", 2, 5},   {Kind::Add, "+", 2, 6},
    {Kind::Sub, "-", 2, 6},        {Kind::Mul, "*", 2, 7},    {Kind::Div, "/", 2, 7},
    {Kind::Mod, "%", 2, 7},        {Kind::Not, "not", 1},     {Kind::Neg, "neg", 1},
    {Kind::Abs, "abs", 1},         {Kind::Floor, "floor", 1}, {Kind::Ceil, "ceil", 1},
    {Kind::Trunc, "trunc", 1},     {Kind::Round, "round", 1}, {Kind::Sqrt, "sqrt", 1},
    {Kind::Min, "min", 2},         {Kind::Max, "max", 2},     {Kind::Fma, "fma", 3},
    {Kind::Select, "select", 3},   {Kind::Guard, "guard", 3}, {Kind::MulHigh, "mul_high", 2},
    {Kind::Complex, "complex", 2}, {Kind::Real, "real", 1},   {Kind::Imag, "imag", 1},
    {Kind::Lookup, "lookup", 5},
});

/// In the order of Combiner.
inline constexpr std::array<std::string_view, 4> kCombiners{"sum", "product", "minimum", "maximum"};

inline const Syntax& syntax_of(Kind kind) {
  return *std::ranges::find(kSyntax, kind, &Syntax::kind);
}
inline std::string_view spelling(Kind kind) { return syntax_of(kind).spelling; }
inline std::string_view spelling(Combiner c) { return kCombiners.at(static_cast<size_t>(c)); }

}  // namespace flambeau
