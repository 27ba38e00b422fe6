// Each of a block's threads has a stack of its own, and runs until it must wait for others. One
// warp gets as far as it can before the next starts, first to last in one block and last to first
// in the next. Where a barrier is missing, some warp therefore reads shared memory too early or too
// late.
#include "threads.h"

#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <vector>

// NOLINTBEGIN(cert-err52-cpp, modernize-avoid-setjmp-longjmp): swapcontext makes a system call.
namespace emulator {

Position block_index, thread_index;

namespace {

constexpr unsigned kWarp = 32;
constexpr size_t kStackBytes =
    (size_t{256} << 10) + 192;  // Their tops fall in different cache sets.

enum class Stop : unsigned char { End, Barrier, WarpOperation };

struct Thread {
  jmp_buf place;
  Stop stop;
};

std::deque<Thread>& all_threads = *new std::deque<Thread>;
Thread* running = nullptr;
jmp_buf scheduler;
const HostKernel* running_kernel = nullptr;
const long* running_arguments = nullptr;
/// A lane may begin its next operation while others still read the last one's data.
std::array<std::array<LaneData, kWarp>, 2> lane_data;
size_t operations = 0;

[[gnu::noinline]] void stop_at(Stop stop) {
  running->stop = stop;
  if (_setjmp(running->place) == 0) _longjmp(scheduler, 1);
}

[[noreturn]] void thread_main() {
  while (true) {
    stop_at(Stop::End);
    running_kernel->run(running_arguments);
  }
}

void add_thread() {
  running = &all_threads.emplace_back();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = std::malloc(kStackBytes), .ss_size = kStackBytes};
  makecontext(&context, thread_main, 0);
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

[[gnu::noinline]] Stop resume(unsigned thread) {
  running = &all_threads[thread];
  thread_index.x = thread;
  if (_setjmp(scheduler) == 0) _longjmp(running->place, 1);
  return running->stop;
}

Stop run_warp(unsigned first, unsigned end) {
  while (true) {
    const Stop stop = resume(first);
    for (unsigned thread = first + 1; thread < end; ++thread) {
      if (resume(thread) != stop) fault("the lanes of a warp have gone different ways");
    }
    if (stop != Stop::WarpOperation) return stop;
    if (end - first != kWarp) fault("a warp operation lacks some lanes");
    ++operations;
  }
}

}  // namespace

void run_block(const HostKernel& kernel, const long* arguments, unsigned block, unsigned threads) {
  while (all_threads.size() < threads) add_thread();
  running_kernel = &kernel;
  running_arguments = arguments;
  block_index.x = block;
  const unsigned warps = (threads + kWarp - 1) / kWarp;
  for (Stop stop = Stop::Barrier; stop == Stop::Barrier;) {
    for (unsigned i = 0; i < warps; ++i) {
      const unsigned first = (block % 2 == 0 ? i : warps - 1 - i) * kWarp;
      const Stop own = run_warp(first, std::min(first + kWarp, threads));
      if (i != 0 && own != stop) fault("some threads do not reach a barrier");
      stop = own;
    }
  }
}

void wait_for_block() { stop_at(Stop::Barrier); }

LaneData* lanes_of_warp() { return lane_data.at(operations % 2).data(); }
void wait_for_warp() { stop_at(Stop::WarpOperation); }

void fault(const char* problem) {
  std::fprintf(stderr, "emulator: %s, in thread %u of block %u\n", problem, thread_index.x,
               block_index.x);
  std::abort();
}

}  // namespace emulator
// NOLINTEND(cert-err52-cpp, modernize-avoid-setjmp-longjmp)
