// How the runtime calls generated code. Stored artifacts depend on it.
#pragma once

#include <cstdint>

namespace flambeau {

using MathCall = double (*)(double, double);

struct KernelArguments {
  void* const* buffers;
  const int64_t* scalars;  ///< A float64 scalar is stored as its bits.
  void* scratch;           ///< Private to the calling thread, and aligned to a cache line.
  const MathCall* math;    ///< In the order of abi/math_library.h.
};

/// Runs the tasks [begin, end). A kernel cannot fail: the VM makes every check before it.
using KernelFunction = void (*)(const KernelArguments* arguments, int64_t begin, int64_t end);

// On a GPU, a kernel's arguments are its buffers, its scalars, the scratch memory of all its
// blocks, and the task index of its first block. Each argument is eight bytes.

/// The widest load on a GPU, in bytes. Every buffer there is aligned to it.
inline constexpr int64_t kWidestLoad = 16;

/// A strided copy kernel, which CUDA code has besides the model's own. Its buffers are the
/// destination, the source, and a table of (size, destination stride, source stride) for each axis,
/// with strides in bytes. Its scalars are the number of axes, the number of words, and the bytes in
/// a word: 1, 2, 4 or 8. Each thread copies one word.
inline constexpr const char* kCopierName = "strided_copy";
inline constexpr int kCopierThreads = 256;

}  // namespace flambeau
