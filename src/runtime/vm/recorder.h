// Turns work that a session repeats into CUDA graphs. Steps are held back until something must come
// after them. A run of steps is known by all that decides its work, addresses included, so a graph
// is never out of date. The second time that a run is met it is recorded, and from then on
// replayed.
#pragma once

#include <map>

#include "base/containers.h"
#include "runtime/devices/device.h"

namespace flambeau {

class Recorder {
 public:
  /// Notes one thing that the next step's work depends on.
  void depends_on(const void* address) { key_.push_back(reinterpret_cast<intptr_t>(address)); }
  void depends_on(std::span<const int64_t> numbers) {
    key_.insert(key_.end(), numbers.begin(), numbers.end());
  }
  /// A step that has been done once must allocate nothing when it is done again.
  void add(Work step) { steps_.push_back(std::move(step)); }

  /// Puts the steps in the device's queue. They all depend on `scratch`.
  void submit(Device& device, const void* scratch);
  void discard();

 private:
  Ints key_;
  std::vector<Work> steps_;
  std::map<Ints, Recording> runs_;  ///< Empty for one that has been met once.
  size_t kept_numbers_ = 0;
};

}  // namespace flambeau
