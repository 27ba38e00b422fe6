// From the body of a Fused node to loop IR. The kernel's buffers are the body's parameters, and
// then its results.
#pragma once

#include "base/target.h"
#include "graph/ir.h"
#include "loops/writer.h"
#include "schedule/knobs.h"

namespace flambeau {

/// Plain serial loops, straight from the definitions: the oracle for every other schedule.
Kernel reference_schedule(const Function& body);

/// A kernel that computes `count` scattered elements of the first result as the reference would. It
/// has one more buffer, of float64 pairs: the expected element, and the actual one in the result.
/// If the result has no formula, the kernel does nothing.
Kernel reference_samples(const Function& body, int64_t count);

/// Tiled, parallel and vectorised, by the generator for the kernel's anchor.
Kernel cpu_schedule(const Function& body, const Target& target, Knobs& knobs);

/// Whether some kernel of the function, or the function itself if it is a kernel's body, would use
/// the target's AMX.
bool uses_amx(const Function& function, const Target& target);

/// In blocks of threads.
Kernel gpu_schedule(const Function& body, const Target& target, Knobs& knobs);

/// Whichever of those two suits the target.
inline Kernel schedule_for(const Function& body, const Target& target, Knobs& knobs) {
  return (target.is_gpu() ? gpu_schedule : cpu_schedule)(body, target, knobs);
}

}  // namespace flambeau
