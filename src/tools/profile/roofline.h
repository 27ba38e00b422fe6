// What this machine can do at best, measured now.
#pragma once

#include <map>

#include "base/target.h"

namespace flambeau {

struct Roofline {
  /// A multiply-add counts as two operations. There is an entry for float32, and for each operand
  /// type that a dot-product instruction takes.
  std::map<DType, double> operations_per_second;
  double bytes_per_second = 0;  ///< Read from main memory.

  /// The rate for a type; float32's rate if the type's products are emulated. Zero if nothing was
  /// measured.
  double operations_on(DType factors) const;
};

/// With the instructions of a target that this processor runs.
Roofline measure_roofline(const Target& target, int threads);

}  // namespace flambeau
