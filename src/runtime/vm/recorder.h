// Turns work that a session repeats into CUDA graphs. Steps are deferred until something must run
// after them. A batch of steps is keyed by everything that determines its work, addresses included,
// so a graph is never stale. A batch is recorded the second time that it is seen, and replayed from
// then on.
#pragma once

#include <map>

#include "base/containers.h"
#include "runtime/devices/device.h"

namespace flambeau {

class Recorder {
 public:
  /// Adds to the key something that the next step's work depends on.
  void depends_on(const void* address) { key_.push_back(reinterpret_cast<intptr_t>(address)); }
  void depends_on(std::span<const int64_t> numbers) {
    key_.insert(key_.end(), numbers.begin(), numbers.end());
  }
  /// A step that has run once must not allocate when it runs again.
  void add(Work step) { steps_.push_back(std::move(step)); }

  /// Puts the steps in the device's queue. They all depend on `scratch`.
  void submit(Device& device, const void* scratch);
  void discard();

 private:
  Ints key_;
  std::vector<Work> steps_;
  std::map<Ints, Recording> runs_;  ///< The recording is empty for a batch seen only once.
  size_t kept_numbers_ = 0;
};

}  // namespace flambeau
