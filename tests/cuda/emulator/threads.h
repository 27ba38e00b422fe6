// What the emulator and the kernels that it compiles share.
#pragma once

#include <array>

namespace emulator {

struct Position {
  unsigned x;
};
extern Position block_index, thread_index;

struct HostKernel {
  void (*run)(const long* arguments);
  int arguments, most_threads;
};

/// Runs one block to its end.
void run_block(const HostKernel& kernel, const long* arguments, unsigned block, unsigned threads);

void wait_for_block();

/// What a lane shows the others in a warp operation.
using LaneData = std::array<float, 12>;
/// Those of the running warp's next operation.
LaneData* lanes_of_warp();
void wait_for_warp();

[[noreturn]] void fault(const char* problem);

}  // namespace emulator
