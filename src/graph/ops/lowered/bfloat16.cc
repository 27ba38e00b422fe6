#include "graph/ops/lowered/bfloat16.h"

#include <cmath>

namespace flambeau {

Pieces::Pieces(const NumberFormat& format, DType left_type, DType right_type) {
  using enum Piece;
  const auto add = [&](Piece on_left, Piece on_right) {
    left.push_back(on_left);
    right.push_back(on_right);
  };
  const bool splits_left = format.splits && left_type != DType::BF16,
             splits_right = format.splits && right_type != DType::BF16;
  // The small products come first, so that a large sum does not round them away.
  if (splits_left) add(Low, FiniteHigh);
  if (splits_right) add(FiniteHigh, Low);
  add(splits_left ? High : Whole, splits_right ? High : Whole);
}

Expr piece_of(const Expr& x, Piece piece) {
  // The largest floats would round to infinity, as one piece or as the sum of two.
  constexpr double kLargestHigh = 0x1.FEp127, kLargestLow = 0x1.FEp119;
  const auto within = [](const Expr& e, double most) {
    return select(e > most, most, select(e < -most, -most, e));
  };
  if (piece == Piece::Whole) return cast(DType::BF16, x);
  const Expr wide = widen(x), is_finite = abs(wide) < INFINITY, high = within(wide, kLargestHigh);
  if (piece == Piece::High) return cast(DType::BF16, select(is_finite, high, wide));
  const Expr low = within(wide - widen(cast(DType::BF16, high)), kLargestLow);
  return cast(DType::BF16, select(is_finite, piece == Piece::Low ? low : high, 0));
}

Expr bfloat16_word(const Expr& first, const Expr& second) {
  const auto bits = [](const Expr& x) {
    return cast(DType::I32, bitcast(DType::I16, cast(DType::BF16, x)));
  };
  const Expr low = bits(first) & 0xFFFF;
  return low | bits(second) << 16;
}

}  // namespace flambeau
