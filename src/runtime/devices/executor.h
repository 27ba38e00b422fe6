// The thread pool that every model and every caller in the process shares.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace flambeau {

inline constexpr int kMostThreads = 256;

struct ParallelJob {
  /// Runs tasks [begin, end). No two running calls have the same `worker`, which is below
  /// `workers`.
  void (*run)(const void* context, int worker, int64_t begin, int64_t end);
  const void* context;
  int64_t tasks;
  int workers;  ///< The most threads worth using, the caller included.
};

/// Returns when every task is done. The caller works too, with as many idle threads as its fair
/// share of the cores allows.
void run_in_parallel(const ParallelJob& job);

/// Calls `work(worker, task)` for each task.
template <class Work>
void for_each_in_parallel(int64_t tasks, int workers, const Work& work) {
  const auto run = [](const void* context, int worker, int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      (*static_cast<const Work*>(context))(worker, task);
    }
  };
  if (workers == 1 || tasks <= 1) return run(&work, 0, 0, tasks);
  run_in_parallel({run, &work, tasks, static_cast<int>(std::min<int64_t>(workers, tasks))});
}

/// How many tasks a worker takes at a time: few enough to balance the load, and enough that taking
/// them costs little.
inline int64_t tasks_in_chunk(int64_t tasks, int64_t workers) {
  constexpr int64_t kChunksForWorker = 32;
  return std::max<int64_t>(tasks / (workers * kChunksForWorker), 1);
}

/// While it lives, its thread counts as one of the callers that divide the cores among them.
class ActiveCaller {
 public:
  ActiveCaller();
  ActiveCaller(const ActiveCaller&) = delete;
  ActiveCaller& operator=(const ActiveCaller&) = delete;
  ~ActiveCaller() { --count_; }

 private:
  std::atomic<int>& count_;
};

}  // namespace flambeau
