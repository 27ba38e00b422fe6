// The driver above the generators, for a kernel whose body is a list of kernels.
#pragma once

#include "base/target.h"
#include "graph/ir.h"
#include "schedule/knobs.h"

namespace flambeau {

Kernel write_chain(const Function& body, const Target& target, Knobs& knobs);

}  // namespace flambeau
