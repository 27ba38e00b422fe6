// The commands `bench` and `profile`.
#pragma once

#include "cli/call.h"

namespace flambeau {

struct MeasureOptions {
  double seconds = 2;
  std::string trace;  ///< Where a profile writes its last call, as Chrome's trace events.
  int cores = 0;      ///< If not zero, a profile models a machine with this many cores.
};

/// Prints latency, throughput, memory and the time to load.
void bench(const CallOptions& call, const MeasureOptions& options);
/// Prints where the time goes, launch by launch.
void profile(const CallOptions& call, const MeasureOptions& options);

}  // namespace flambeau
