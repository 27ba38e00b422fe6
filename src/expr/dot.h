// Arithmetic on narrow elements that are packed into words, as VNNI and its like do it. Each target
// lists the instructions that it has for this, in base/target.cc.
#pragma once

#include "base/dot_instruction.h"
#include "expr/expr.h"

namespace flambeau {

/// `sum`, plus the product of each element of `right` with that of a word of `left`, which has one
/// for each of the form's rows. Integers wrap.
Expr dot(DotTypes types, const Exprs& left, const Expr& right, const Expr& sum);
DotTypes types_of_dot(const Expr& e);

/// For each of the two int16s in an int32, the high half of its product with the other operand's.
inline Expr mul_high(const Expr& a, const Expr& b) { return make(Kind::MulHigh, {a, b}); }

/// The word of flat memory that begins at `element`, which is a load. Only a CPU can read one.
Expr word_at(DType type, const Expr& element);
/// The word that has the low bits of each of these integers, the first at its low end.
Expr word_of(DType type, const Exprs& elements);
/// One element of a word, counted from its low end, as an int32 or a float32.
Expr element_of_word(DType type, const Expr& word, const Expr& position);

/// A Dot or a MulHigh by plain arithmetic, for a processor that lacks the instruction.
Expr imitate(const Expr& e);
/// A Dot of four bytes as two of int16s, which is faster where those have an instruction.
Expr dot_by_shorts(const Expr& e);

}  // namespace flambeau
