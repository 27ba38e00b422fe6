#include "runtime/devices/executor.h"

#include <gmock/gmock.h>

#include <thread>

#include "tools/profile/ideal_cores.h"

namespace flambeau {
namespace {

/// Counts the runs of each task, and notes if two calls ever have one worker's number at once.
struct Tally {
  explicit Tally(int64_t tasks) : runs(tasks) {}

  static void run(const void* context, int worker, int64_t begin, int64_t end) {
    const auto& tally = *static_cast<const Tally*>(context);
    if (tally.is_busy.at(worker).exchange(true)) tally.clashed = true;
    for (int64_t task = begin; task < end; ++task) ++tally.runs.at(task);
    tally.is_busy.at(worker) = false;
  }

  mutable std::vector<int> runs;
  mutable std::array<std::atomic<bool>, 13> is_busy{};
  mutable std::atomic<bool> clashed = false;
};

TEST(Executor, RunsEachTaskOnceForManyCallersAtOnce) {
  const auto call = [](int seed) {
    const ActiveCaller caller;
    for (int round = 0; round < 60; ++round) {
      const Tally tally((seed * 131 + round * round * 7) % 3000);
      run_in_parallel({Tally::run, &tally, std::ssize(tally.runs), 1 + (seed + round) % 13});
      EXPECT_THAT(tally.runs, testing::Each(1));
      EXPECT_FALSE(tally.clashed);
    }
  };
  call(0);
  const std::array callers{std::jthread(call, 1), std::jthread(call, 2), std::jthread(call, 3)};
}

TEST(IdealCores, GivesEachChunkToTheFirstFreeWorker) {
  const std::vector<double> chunks{3, 1, 1, 2};
  EXPECT_EQ(modelled_seconds(chunks, 1), 7);
  EXPECT_DOUBLE_EQ(modelled_seconds(chunks, 2), 4 + kBarrierSeconds + 2 * kBarrierSecondsForWorker);
  EXPECT_DOUBLE_EQ(modelled_seconds(chunks, 9), 3 + kBarrierSeconds + 9 * kBarrierSecondsForWorker);
}

}  // namespace
}  // namespace flambeau
