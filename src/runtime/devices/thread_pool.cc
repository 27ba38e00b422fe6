#include "runtime/devices/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <csignal>
#include <mutex>
#include <system_error>
#include <thread>

namespace flambeau {
namespace {

/// Long enough to bridge the gaps between one call's kernels; then a worker sleeps.
constexpr std::chrono::microseconds kSpinTime{500};
constexpr int64_t kChunksPerThread = 32;

void relax() {
#ifdef __aarch64__
  asm volatile("yield");
#else
  __builtin_ia32_pause();
#endif
}

/// Spins until `done` or, if `patience` is given, until it runs out.
template <class Condition>
bool spin_until(Condition done, std::chrono::microseconds patience = std::chrono::hours(24)) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  do {
    for (int i = 0; i < 512; ++i) {
      if (done()) return true;
      relax();
    }
    std::this_thread::yield();  // There may be more threads than cores.
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

class ThreadPool {
 public:
  /// Never destroyed, since workers outlive `main`. A forked child has no workers, so it starts
  /// anew.
  static ThreadPool& instance() {
    static ThreadPool* pool = [] {
      pthread_atfork(nullptr, nullptr, [] { pool = new ThreadPool; });
      return new ThreadPool;
    }();
    return *pool;
  }

  void run(const ParallelJob& job) {
    const std::unique_lock lock(busy_, std::try_to_lock);
    if (!lock) return job.run(job.context, 0, 0, job.tasks);
    start_workers(job.threads - 1);
    job_ = job;
    fegetmode(&float_mode_);
    // Each thread starts on a run of its own, so that it tends to meet the same data each time.
    for (int t = 0; t < job.threads; ++t) {
      shares_[t].next.store(job.tasks * t / job.threads, std::memory_order_relaxed);
      shares_[t].end = job.tasks * (t + 1) / job.threads;
    }
    gate_.store(kOpen);
    generation_.fetch_add(1);
    generation_.notify_all();
    work(0);
    // A worker that is late finds the gate shut, and is not waited for.
    gate_.fetch_and(~kOpen);
    while (!spin_until([&] { return gate_.load() == 0; })) continue;
  }

 private:
  static constexpr uint32_t kOpen = 1U << 31;

  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void start_workers(int wanted) {
    if (workers_ >= wanted) return;
    sigset_t all, before;  // Signals are for the application's own threads.
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      for (; workers_ < wanted; ++workers_) {
        std::thread(&ThreadPool::serve, this, workers_ + 1).detach();
      }
    } catch (const std::system_error&) {
      workers_ = wanted;  // Those that did start take over the others' shares.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  [[noreturn]] void serve(int thread) {
    for (uint32_t seen = 0;;) {
      if (!spin_until([&] { return generation_.load() != seen; }, kSpinTime)) {
        generation_.wait(seen);
      }
      seen = generation_.load();
      uint32_t gate = gate_.load();
      while ((gate & kOpen) != 0 && !gate_.compare_exchange_weak(gate, gate + 1)) continue;
      if ((gate & kOpen) == 0) continue;
      if (thread < job_.threads) {
        fesetmode(&float_mode_);
        work(thread);
      }
      gate_.fetch_sub(1);
    }
  }

  void work(int thread) {
    const int64_t chunk = std::max<int64_t>(job_.tasks / (job_.threads * kChunksPerThread), 1);
    for (int i = 0; i < job_.threads; ++i) {
      Share& share = shares_[(thread + i) % job_.threads];
      for (int64_t begin = 0;
           (begin = share.next.fetch_add(chunk, std::memory_order_relaxed)) < share.end;) {
        job_.run(job_.context, thread, begin, std::min(begin + chunk, share.end));
      }
    }
  }

  std::array<Share, kMostThreads> shares_{};
  alignas(64) std::atomic<uint32_t> generation_;
  std::atomic<uint32_t> gate_;  ///< kOpen, and the number of workers inside.
  ParallelJob job_{};
  femode_t float_mode_{};  ///< The caller's rounding, and whether it flushes subnormals.
  alignas(64) std::mutex busy_;
  int workers_ = 0;
};

}  // namespace

void run_in_parallel(const ParallelJob& job) { ThreadPool::instance().run(job); }

}  // namespace flambeau
