// A GPU moves memory fastest in loads and stores of 16 bytes. Generators just give a thread several
// consecutive elements in a short loop, and this pass finds the accesses that can be merged.
#pragma once

#include "base/target.h"
#include "loops/ir.h"

namespace flambeau::gpu {

/// How many consecutive elements of the narrowest type that `e` reads fill the widest load. The
/// result is a power of two, and is proved to divide `count`.
int64_t elements_in_load(const Target& target, const Expr& e, const Expr& count);

/// Rewrites each short innermost loop to work on thread-private arrays, with wide copies before and
/// after the loop. It does so only for elements that are proved to be consecutive and aligned.
Kernel use_wide_copies(Kernel kernel, const Target& target);

}  // namespace flambeau::gpu
