// The dot product of the narrow elements that are packed into two int32 words, as VNNI and its
// like compute it. Each target lists the instructions that it has for this, in base/target.cc.
#pragma once

#include "expr/expr.h"

namespace flambeau {

/// What the words hold: two bfloat16s, two int16s or four bytes.
struct DotTypes {
  DType left, right;

  int64_t elements() const { return size_of(DType::I32) / size_of(left); }
  DType sum() const { return is_float(left) ? DType::F32 : DType::I32; }
};

/// `sum`, plus the product of each element of `left` with that of `right`.
Expr dot(DotTypes types, const Expr& left, const Expr& right, const Expr& sum);
DotTypes types_of_dot(const Expr& e);

/// One element of a word, counted from its low end, as the type of a sum.
Expr element_of_word(DType type, const Expr& word, const Expr& position);

/// The same value by plain arithmetic, for a processor that lacks the instruction.
Expr imitate_dot(const Expr& e);

}  // namespace flambeau
