// Integer arithmetic that is defined for every operand. Generated code gives the same answers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace flambeau {

/// Rounds down. A zero divisor gives zero, and MIN / -1 wraps.
constexpr int64_t floor_div(int64_t a, int64_t b) {
  if (b == 0) return 0;
  if (b == -1) return static_cast<int64_t>(0 - static_cast<uint64_t>(a));
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

/// Takes the sign of the divisor. A zero divisor gives zero.
constexpr int64_t floor_mod(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return 0;
  const int64_t rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

constexpr size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

}  // namespace flambeau
