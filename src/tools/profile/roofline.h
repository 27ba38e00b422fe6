// What this machine can do at best, measured now.
#pragma once

#include <map>

#include "base/dtype.h"

namespace flambeau {

struct Roofline {
  /// With a multiply-add as two. It has float32, and each type of factor that an instruction takes.
  std::map<DType, double> operations_per_second;
  double bytes_per_second = 0;  ///< Read from main memory.

  /// Float32's, for a type whose products are imitated. Zero if nothing was measured.
  double operations_on(DType factors) const;
};

Roofline measure_roofline(int threads);

}  // namespace flambeau
