// A fork-join pool with work stealing, which runs the jobs of many callers at once.
//
// Each pool thread has a mailbox. A caller claims the idle threads that it wants, and posts its job
// only to them. The tasks are split into one range for each worker, so that a worker tends to touch
// the same data in each kernel. A worker that finishes steals from a few others. The caller then
// takes the job back from any thread that has not started, and waits only for the rest.
#include "runtime/devices/executor.h"

#include <pthread.h>

#include <array>
#include <cfenv>
#include <chrono>
#include <csignal>
#include <system_error>
#include <thread>

#include <utility>
#include "base/resources.h"

namespace flambeau {
namespace {

/// Long enough to bridge the gaps between one call's kernels; then a thread sleeps.
constexpr std::chrono::microseconds kSpinTime{500};
constexpr size_t kLineBytes = 64;

void relax() {
#ifdef __aarch64__
  asm volatile("yield");
#else
  __builtin_ia32_pause();
#endif
}

/// Spins until `done`, or until `patience` runs out.
template <class Condition>
bool spin_until(Condition done, std::chrono::microseconds patience) {
  constexpr int kSpinsBeforeYield = 512;
  if (done()) return true;
  const auto deadline = std::chrono::steady_clock::now() + patience;
  do {
    for (int i = 0; i < kSpinsBeforeYield; ++i) {
      if (done()) return true;
      relax();
    }
    std::this_thread::yield();  // There may be more threads than cores.
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

/// A running job. It lives on its caller's stack.
class SharedJob {
 public:
  SharedJob(const ParallelJob& job, int workers)
      : job_(job), workers_(workers), chunk_(tasks_in_chunk(job.tasks, workers)) {
    fegetmode(&float_mode_);
    for (int i = 0; i < workers; ++i) {
      ranges_[i].next = job.tasks * i / workers;
      ranges_[i].end = job.tasks * (i + 1) / workers;
    }
  }

  /// A pool thread steals from its neighbours on a hypercube, so it touches log(workers) ranges.
  void help(int worker) {
    fesetmode(&float_mode_);
    drain(worker, worker);
    for (int bit = 1; bit < workers_; bit *= 2) {
      if ((worker ^ bit) < workers_) drain(worker ^ bit, worker);
    }
  }

  /// The caller goes through every range, so no task waits for a thread that never starts.
  void lead() {
    for (int range = 0; range < workers_; ++range) drain(range, 0);
  }

 private:
  struct alignas(kLineBytes) Range {
    int64_t next, end;
  };

  void drain(int position, int worker) {
    Range& range = ranges_[position];
    const std::atomic_ref next(range.next);
    // A plain load first avoids taking ownership of a finished range's cache line.
    while (next.load(std::memory_order_relaxed) < range.end) {
      const int64_t begin = next.fetch_add(chunk_, std::memory_order_relaxed);
      if (begin < range.end) {
        job_.run(job_.context, worker, begin, std::min(begin + chunk_, range.end));
      }
    }
  }

  ParallelJob job_;
  int workers_;
  int64_t chunk_;
  femode_t float_mode_{};  ///< The caller's rounding mode, and whether it flushes subnormals.
  std::array<Range, kMostThreads> ranges_;  ///< Only the first `workers_` are initialised.
};

struct alignas(kLineBytes) Mailbox {
  /// A caller moves it from Idle through Claimed to Posted, and back to Idle from Posted or Done.
  /// The pool thread moves it from Posted through Running to Done.
  enum class State : uint8_t { Idle, Claimed, Posted, Running, Done };

  std::atomic<State> state = State::Idle;
  // These belong to the caller that has claimed the mailbox.
  SharedJob* job = nullptr;
  int worker = 0;
  bool has_thread = false;
  /// The thread spins and sleeps on this, in a cache line that a claim does not disturb.
  alignas(kLineBytes) std::atomic<uint32_t> posts = 0;

  bool move(State from, State to) {
    return state.load(std::memory_order_relaxed) == from && state.compare_exchange_strong(from, to);
  }
};

class Executor {
  using enum Mailbox::State;

 public:
  /// Never destroyed, since its threads outlive `main`. A forked child has none of those threads,
  /// so it gets a new executor.
  static Executor& instance() {
    static Executor* executor = [] {
      pthread_atfork(nullptr, nullptr, [] { executor = new Executor(executor->cores_); });
      return new Executor(std::min(usable_processors(), kMostThreads));
    }();
    return *executor;
  }

  std::atomic<int>& callers() { return callers_; }

  void run(const ParallelJob& job) {
    // A user who asks for more threads than there are cores gets them.
    int cores = cores_;
    while (cores < job.workers && !cores_.compare_exchange_weak(cores, job.workers)) continue;
    cores = std::max(cores, job.workers);
    const int wanted = std::min(job.workers, cores / std::max<int>(callers_, 1)) - 1;

    std::array<Mailbox*, kMostThreads> helpers;
    int count = 0;
    for (int i = 0; i < cores - 1 && count < wanted; ++i) {
      if (mailboxes_[i].move(Idle, Claimed)) helpers[count++] = &mailboxes_[i];
    }
    if (count == 0) return job.run(job.context, 0, 0, job.tasks);
    SharedJob shared(job, count + 1);
    for (int i = 0; i < count; ++i) post(*helpers[i], shared, i + 1);
    shared.lead();
    for (int i = 0; i < count; ++i) take_back(*helpers[i]);
  }

 private:
  explicit Executor(int cores) : cores_(cores) {}

  void post(Mailbox& mailbox, SharedJob& job, int worker) {
    if (!std::exchange(mailbox.has_thread, true)) start_thread(mailbox);
    mailbox.job = &job;
    mailbox.worker = worker;
    mailbox.state.store(Posted, std::memory_order_release);
    ++mailbox.posts;
    mailbox.posts.notify_one();
  }

  static void take_back(Mailbox& mailbox) {
    if (mailbox.move(Posted, Idle)) return;
    while (!spin_until([&] { return mailbox.state == Done; }, kSpinTime)) continue;
    mailbox.state.store(Idle, std::memory_order_release);
  }

  void start_thread(Mailbox& mailbox) {
    // Signals are for the application's own threads, except those of a fault: if a thread blocks
    // one of them, the application's handler never sees it.
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (const int fault : {SIGBUS, SIGFPE, SIGILL, SIGSEGV}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    try {
      std::thread([this, &mailbox] { serve(mailbox); }).detach();
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): others steal its tasks.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  [[noreturn]] void serve(Mailbox& mailbox) {
    for (uint32_t seen = 0;;) {
      // If callers fill the cores, spinning would only take time from them.
      spin_until([&] { return mailbox.posts != seen || callers_ >= cores_; }, kSpinTime);
      // Even a wait that returns at once would cost the caller a system call to wake this thread.
      if (mailbox.posts == seen) mailbox.posts.wait(seen);
      seen = mailbox.posts;
      if (!mailbox.move(Posted, Running)) continue;
      mailbox.job->help(mailbox.worker);
      mailbox.state.store(Done, std::memory_order_release);
    }
  }

  std::array<Mailbox, kMostThreads - 1> mailboxes_;
  std::atomic<int> cores_;
  std::atomic<int> callers_ = 0;
};

}  // namespace

void run_in_parallel(const ParallelJob& job) { Executor::instance().run(job); }

ActiveCaller::ActiveCaller() : count_(Executor::instance().callers()) { ++count_; }

}  // namespace flambeau
