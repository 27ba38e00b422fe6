// From a fused module to bytecode and kernels.
#pragma once

#include "driver/assembler.h"
#include "graph/ir.h"

namespace flambeau {

using Scheduler = std::function<Kernel(const Function& body)>;

/// The constants that `main` uses, in the order of their slots.
Values weights_of(const Module& module);

/// Adds the kernels that the function launches to `kernels`.
std::unique_ptr<stored::FunctionT> assemble(const Module& module, const Scheduler& scheduler,
                                            KernelSet& kernels);

}  // namespace flambeau
