#include "runtime/devices/device.h"

#include <chrono>

namespace flambeau {

double Device::time(const KernelCall& call) {
  using Clock = std::chrono::steady_clock;
  synchronise();
  const Clock::time_point start = Clock::now();
  launch(call);
  synchronise();
  return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace flambeau
