// Products of floats as products of bfloat16.
//
// A float32 is nearly the sum of two bfloat16 *pieces*, a high and a low one. Three products of
// pieces then give a float32 product with an error near 4e-6:
//   a * b = high(a) * high(b) + low(a) * high(b) + high(a) * low(b)
// The pieces are laid end to end along K, so that one longer sum adds all three.
#pragma once

#include "graph/ops/lowered/encoding.h"

namespace flambeau {

enum class Piece : uint8_t {
  Whole,  ///< The number, rounded once.
  High,
  Low,  ///< Zero for an infinity or a NaN.
  /// High, but zero for an infinity or a NaN. It multiplies the other side's Low, which may be zero
  /// or have either sign, and would turn an infinite product into NaN.
  FiniteHigh,
};

/// Each piece on the left is multiplied by the one at the same position on the right.
struct Pieces {
  /// For a format of bfloat16, and operands of these types. A bfloat16 operand has no low piece.
  Pieces(const NumberFormat& format, DType left_type, DType right_type);

  std::vector<Piece> left, right;
};

Expr piece_of(const Expr& x, Piece piece);

/// Rounds two floats to bfloat16, and packs them into a word.
Expr bfloat16_word(const Expr& first, const Expr& second);

}  // namespace flambeau
