// The extensions of the instruction set that this processor has.
#pragma once

#include <cstdint>

namespace flambeau {

enum IsaExtension : uint8_t {
  kAvx2 = 1 << 0,    ///< With the rest of x86-64-v3.
  kAvx512 = 1 << 1,  ///< With the rest of x86-64-v4.
  kAvxVnni = 1 << 2,
  kAvx512Vnni = 1 << 3,
  kAvx512Bf16 = 1 << 4,
  kNeon = 1 << 5,
  kDotProd = 1 << 6,
  kI8mm = 1 << 7,
};
/// A bit mask of IsaExtension values.
using IsaExtensions = unsigned;

IsaExtensions host_extensions();

}  // namespace flambeau
