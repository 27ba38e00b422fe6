// Products of floats as products of bfloat16.
//
// A float32 is nearly the sum of two bfloat16 *pieces*, a high and a low one. Three products of
// pieces then give a float32 product with an error near 4e-6:
//   a * b = low(a) * high(b) + high(a) * high(b) + high(a) * low(b)
// Each product shares an operand with the one before it, which can then stay in its register.
//
// A low piece may be zero or have either sign, so an infinite high piece would turn an infinite
// product into NaN. An infinity is therefore kept in the low piece, which only meets high ones.
#pragma once

#include "expr/expr.h"

namespace flambeau {

enum class Piece : uint8_t {
  Whole,  ///< The number, rounded once.
  High,   ///< Always finite. That of an infinity is 1 or -1.
  Low,
};

Expr piece_of(const Expr& x, Piece piece);

struct PieceProduct {
  Piece left, right;
};

/// The products to add up, if the left operand is split, or both are, or neither.
std::vector<PieceProduct> piece_products(bool splits_left, bool splits_right);

}  // namespace flambeau
