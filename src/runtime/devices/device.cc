#include "runtime/devices/device.h"

#include <algorithm>
#include <chrono>
#include <vector>

namespace flambeau {

void for_each_grid(const KernelCall& call,
                   const std::function<void(unsigned, std::span<void*>)>& launch) {
  int64_t first = 0;
  std::vector<void*> arguments;
  const auto pass = [&](const void* value) { arguments.push_back(const_cast<void*>(value)); };
  for (void* const& memory : call.buffers) pass(static_cast<const void*>(&memory));
  for (const int64_t& scalar : call.scalars) pass(&scalar);
  pass(static_cast<const void*>(&call.scratch));
  pass(&first);
  for (; first < call.tasks; first += call.workers) {
    launch(std::min(call.workers, call.tasks - first), arguments);
  }
}

double Device::time(const KernelCall& call) {
  using Clock = std::chrono::steady_clock;
  synchronise();
  const Clock::time_point start = Clock::now();
  launch(call);
  synchronise();
  return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace flambeau
