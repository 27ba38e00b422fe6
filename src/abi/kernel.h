// How the runtime calls generated code. Stored artifacts depend on it.
#pragma once

#include <cstdint>

namespace flambeau {

using MathCall = double (*)(double, double);

struct KernelArguments {
  void* const* buffers;
  const int64_t* scalars;  ///< A float64 scalar is stored as its bits.
  void* scratch;           ///< The calling thread's own, aligned to a cache line.
  const MathCall* math;    ///< In the order of abi/math_library.h.
};

/// Runs the tasks [begin, end). A kernel cannot fail: the VM makes every check before it.
using KernelFunction = void (*)(const KernelArguments* arguments, int64_t begin, int64_t end);

// On a GPU, a kernel takes its buffers, its scalars, the scratch of all its blocks, and the task of
// its first block. Each is eight bytes.

/// On a GPU, every buffer starts at a multiple of this, which is the most that one load takes.
inline constexpr int64_t kWidestLoad = 16;

/// A kernel that code for CUDA has besides the model's. Its buffers are where to copy to, where
/// from, and a size and those two's strides in bytes for each axis. Its scalars are the number of
/// axes, the number of words, and the bytes in a word: 1, 2, 4 or 8. Each thread copies one word.
inline constexpr const char* kCopierName = "strided_copy";
inline constexpr int kCopierThreads = 256;

}  // namespace flambeau
