// A model of how a call would run on more cores than this machine has. It times each launch's tasks
// on one core, and deals them to ideal cores: ones that share no memory bandwidth and no cache.
#pragma once

#include <map>

#include "runtime/vm/session.h"

namespace flambeau {

/// What it costs to start and join a launch's workers: a fixed part, and a part for each worker.
inline constexpr double kBarrierSeconds = 1e-6, kBarrierSecondsForWorker = 0.1e-6;

/// The time until the last of `workers` ends, if each takes the next chunk whenever it is free.
double modelled_seconds(const std::vector<double>& chunks, int64_t workers);

/// While this object lives, the session runs on one thread. The Model's thread count is the number
/// of cores to simulate.
class IdealCores {
 public:
  /// Of one launch of the program, in seconds, over all the times that it ran.
  struct Times {
    double serial = 0;    ///< The sum of its tasks.
    double parallel = 0;  ///< The estimate for the ideal cores.
    int64_t tasks = 0;
  };

  /// Throws an UnsupportedError if the model is for a GPU.
  explicit IdealCores(Session& session);
  IdealCores(const IdealCores&) = delete;
  IdealCores& operator=(const IdealCores&) = delete;
  ~IdealCores() { session_.set_launcher({}); }

  /// Each task counts at its median time, so that an interruption is not blamed on the task.
  std::map<const stored::Launch*, Times> times() const;
  /// The real time that launches have taken. The rest of a call's time is serial.
  double seconds_in_launches() const { return seconds_in_launches_; }

 private:
  void launch(const stored::Launch& site, const KernelCall& call);

  Session& session_;
  /// By launch, tasks and workers: for each chunk of tasks, its time in each run.
  std::map<std::tuple<const stored::Launch*, int64_t, int64_t>, std::vector<std::vector<double>>>
      samples_;
  double seconds_in_launches_ = 0;
};

}  // namespace flambeau
