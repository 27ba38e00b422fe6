#include "runtime/vm/recorder.h"

namespace flambeau {
namespace {

/// Launching a graph costs about as much as launching two kernels.
constexpr size_t kFewestSteps = 3;
/// The limit on the total length of the keys. Beyond it all graphs are dropped, and recorded again
/// as needed.
constexpr size_t kMostKeptNumbers = size_t{1} << 19;

}  // namespace

void Recorder::submit(Device& device, const void* scratch) {
  const auto take_steps = [&](Queue& queue) {
    for (const Work& step : steps_) step(queue);
  };
  if (steps_.size() < kFewestSteps) {
    take_steps(device);
    return discard();
  }
  depends_on(scratch);
  if (const auto known = runs_.find(key_); known != runs_.end()) {
    if (!known->second) known->second = device.record(take_steps);
    known->second(device.stream());
    return discard();
  }
  take_steps(device);
  if (kept_numbers_ + key_.size() > kMostKeptNumbers) {
    runs_.clear();
    kept_numbers_ = 0;
  }
  kept_numbers_ += key_.size();
  runs_.try_emplace(key_);
  discard();
}

void Recorder::discard() {
  key_.clear();
  steps_.clear();
}

}  // namespace flambeau
