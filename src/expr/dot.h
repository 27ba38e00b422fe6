// Arithmetic on narrow elements that are packed into words, as VNNI and its like do it. Each target
// lists the instructions that it has for this, in base/target.cc.
#pragma once

#include "base/containers.h"
#include "base/dot_instruction.h"
#include "expr/expr.h"

namespace flambeau {

/// `sum` plus the dot product of the elements of `right` and those of a word of `left`. `left` has
/// one word for each row of the DotForm. Integers wrap.
Expr dot(DotTypes types, const Exprs& left, const Expr& right, const Expr& sum);
DotTypes types_of_dot(const Expr& e);

/// For each of the two int16s in an int32, the high half of its product with the other operand's.
inline Expr mul_high(const Expr& a, const Expr& b) { return make(Kind::MulHigh, {a, b}); }

/// Replaces each byte of a word, which must be below 16, with that entry of a table of bytes. The
/// node's other four arguments hold four entries each.
Expr lookup(const Expr& word, Ints table);

/// Reads a whole word of flat memory, starting at the Load `element`. Only CPUs support this.
Expr word_at(DType type, const Expr& element);
/// Packs the low bits of each integer into one word, with the first integer at the low end.
Expr word_of(DType type, const Exprs& elements);
/// One element of a word, counted from its low end, as an int32 or a float32.
Expr element_of_word(DType type, const Expr& word, const Expr& position);

/// Emulates a Dot, a MulHigh or a Lookup, for a processor that lacks the instruction.
Expr imitate(const Expr& e);
/// Rewrites a Dot of four bytes as two Dots of int16s, which is faster on a processor that has an
/// instruction for int16s.
Expr dot_by_shorts(const Expr& e);

}  // namespace flambeau
