// Searches the generators' knobs, by timing each kernel where it runs: inside its model.
#pragma once

#include "driver/pipeline.h"
#include "schedule/schedule.h"
#include "tools/workload.h"

namespace flambeau {

struct TuningStatus {
  int64_t tried = 0;  ///< Candidates, in this run.
  int64_t wrong = 0;  ///< Candidates with wrong results. Each is a bug in a generator.
  int64_t left = 0;
  double speedup = 1;  ///< From this run's changes.
};

using TunedScheduler = std::function<Kernel(const Function& body, const Target&, Knobs&)>;

/// Changes one knob of every kernel in each round, and keeps the changes that are faster both for
/// their kernel and for the whole model. After each round `records` is ready to save, and `go_on`
/// decides whether to run another.
void tune(Module module, const CompileOptions& options, int threads, const Workload& workload,
          TuningRecords& records, const std::function<bool(const TuningStatus&)>& go_on,
          const TunedScheduler& scheduler = schedule_for);

}  // namespace flambeau
