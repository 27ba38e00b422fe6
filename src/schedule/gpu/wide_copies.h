// A GPU moves memory fastest in loads and stores of 16 bytes. Generators only give a thread several
// neighbouring elements, in a short loop, and this finds the accesses that can then be joined.
#pragma once

#include "base/target.h"
#include "loops/ir.h"

namespace flambeau::gpu {

/// How many neighbours fill the widest load of the narrowest thing that `e` reads. It is a power of
/// two, and is proved to divide `count`.
int64_t elements_in_load(const Target& target, const Expr& e, const Expr& count);

/// Has each short innermost loop work on a thread's own arrays, with wide copies before and after
/// it, wherever its elements are proved to be neighbours and to be aligned.
Kernel use_wide_copies(Kernel kernel, const Target& target);

}  // namespace flambeau::gpu
