// The extensions of the instruction set that this processor has.
#pragma once

#include <cstdint>

namespace flambeau {

enum IsaExtension : uint16_t {
  kAvx2 = 1 << 0,    ///< With the rest of x86-64-v3.
  kAvx512 = 1 << 1,  ///< With the rest of x86-64-v4.
  kAvxVnni = 1 << 2,
  kAvx512Vnni = 1 << 3,
  kAvx512Bf16 = 1 << 4,
  kNeon = 1 << 5,
  kDotProd = 1 << 6,
  kI8mm = 1 << 7,
  kAmx = 1 << 8,  ///< Intel's tile registers, with their products of bytes and of bfloat16.
};
/// A bit mask of IsaExtension values.
using IsaExtensions = unsigned;

/// A process may use kAmx only after `request_amx`.
IsaExtensions host_extensions();

/// Asks Linux to let this process, and those that it forks, use AMX. Linux refuses if the processor
/// lacks AMX, or if a thread's signal stack is too small to save the tile registers.
bool request_amx();

}  // namespace flambeau
