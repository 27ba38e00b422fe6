#include "graph/ops/lowered/bfloat16.h"

#include <cmath>

#include "loops/tensor.h"

namespace flambeau {

Expr piece_of(const Expr& x, Piece piece) {
  // The largest floats would round to infinity, as one piece or as the sum of two.
  constexpr double kLargestHigh = 0x1.FEp127, kLargestLow = 0x1.FEp119;
  const auto within = [](const Expr& e, double most) {
    const Expr below = select(e < most, e, most);
    return select(below > -most, below, -most);
  };
  if (piece == Piece::Whole) return cast(DType::BF16, x);
  const Expr wide = widen(x), is_finite = abs(wide) < INFINITY;
  const Expr high =
      cast(DType::BF16, select(is_finite, within(wide, kLargestHigh), within(wide, 1)));
  if (piece == Piece::High) return high;
  return cast(DType::BF16, select(is_finite, within(wide - widen(high), kLargestLow), wide));
}

std::vector<PieceProduct> piece_products(bool splits_left, bool splits_right) {
  using enum Piece;
  if (splits_right) return {{Low, High}, {High, High}, {High, Low}};
  if (splits_left) return {{Low, High}, {High, Whole}};
  return {{Whole, Whole}};
}

}  // namespace flambeau
