// The one pool of threads that every model in the process shares.
#pragma once

#include <cstdint>

namespace flambeau {

inline constexpr int kMostThreads = 256;

struct ParallelJob {
  /// Runs tasks [begin, end). No two running calls have the same `thread`, which is below
  /// `threads`.
  void (*run)(const void* context, int thread, int64_t begin, int64_t end);
  const void* context;
  int64_t tasks;
  int threads;
};

/// Returns when every task is done. The caller works too, and works alone if the pool is busy.
void run_in_parallel(const ParallelJob& job);

}  // namespace flambeau
