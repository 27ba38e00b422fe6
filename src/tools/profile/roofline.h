// What this machine can do at best, measured now.
#pragma once

namespace flambeau {

struct Roofline {
  double operations_per_second;  ///< In float32, with a multiply-add as two.
  double bytes_per_second;       ///< Read from main memory.
};

Roofline measure_roofline(int threads);

}  // namespace flambeau
