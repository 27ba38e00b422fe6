// Constant bounds on an index.
#pragma once

#include <algorithm>
#include <cstdint>

namespace flambeau {

/// Both ends are included. kMin and kMax stand for no bound.
struct Interval {
  static constexpr int64_t kMin = INT64_MIN, kMax = INT64_MAX;
  int64_t lo = kMin, hi = kMax;

  bool operator==(const Interval&) const = default;

  friend Interval operator+(Interval a, Interval b) {
    Interval sum;
    if (a.lo == kMin || b.lo == kMin || __builtin_add_overflow(a.lo, b.lo, &sum.lo)) sum.lo = kMin;
    if (a.hi == kMax || b.hi == kMax || __builtin_add_overflow(a.hi, b.hi, &sum.hi)) sum.hi = kMax;
    return sum;
  }

  friend Interval operator*(Interval a, Interval b) {
    const auto [lo, hi] =
        std::minmax({times(a.lo, b.lo), times(a.lo, b.hi), times(a.hi, b.lo), times(a.hi, b.hi)});
    return {lo, hi};
  }

 private:
  static int64_t times(int64_t a, int64_t b) {
    if (a == 0 || b == 0) return 0;
    const bool open = a == kMin || a == kMax || b == kMin || b == kMax;
    int64_t product = 0;
    if (!open && !__builtin_mul_overflow(a, b, &product)) return product;
    return (a < 0) == (b < 0) ? kMax : kMin;
  }
};

}  // namespace flambeau
