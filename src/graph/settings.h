// The bound on an operator's integer attributes.
#pragma once

#include "base/limits.h"

namespace flambeau {

/// Bounds a fixed integer of an operator, such as a stride, so that type rules can multiply two
/// without overflow.
inline int64_t checked_setting(int64_t value) {
  constexpr Limit kMagnitude{1 << 30, "for an operator's fixed integer"};
  if (value < -kMagnitude.most || value > kMagnitude.most) kMagnitude.refuse();
  return value;
}

}  // namespace flambeau
