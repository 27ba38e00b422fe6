// Interpolation between the pixels of an image.
#pragma once

#include "frontend/aten/checks.h"
#include "frontend/aten/support/promotion.h"

namespace flambeau::aten {

struct Tap {
  Expr position, weight;
};
using Taps = std::vector<Tap>;

/// Keys' cubic, which is 1 at 0 and 0 at every other whole number.
inline Expr cubic(const Expr& offset, double a) {
  const Expr t = abs(offset);
  return select(t <= 1, ((a + 2) * t - (a + 3)) * t * t + 1,
                select(t < 2, ((a * t - 5 * a) * t + 8 * a) * t - 4 * a, 0));
}

inline Taps linear_taps(const Expr& at) {
  return {{floor(at), 1 - (at - floor(at))}, {floor(at) + 1, at - floor(at)}};
}

inline Taps cubic_taps(const Expr& at) {
  return mapped(sequence(-1, 3),
                [&](int64_t k) { return Tap{floor(at) + k, cubic(at - floor(at) - k, -0.75)}; });
}

inline Expr weighted(const Taps& taps, const Unary& read) {
  const Exprs terms = mapped(
      taps, [&](const Tap& tap) { return tap.weight * widen(read(as_index(tap.position))); });
  return std::accumulate(terms.begin() + 1, terms.end(), terms[0]);
}

/// The same image, stored channels-last. Reading a tap is then a vector load, and not a gather.
inline Tensor channels_last(Builder& b, const Tensor& x) {
  return move_axis(b.emit(Copy(), {move_axis(x, 1, x.rank() - 1)}), x.rank() - 1, 1);
}

}  // namespace flambeau::aten
