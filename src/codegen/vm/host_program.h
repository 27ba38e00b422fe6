// From a fused module to bytecode and kernels.
#pragma once

#include <span>

#include "codegen/vm/assembler.h"
#include "graph/ir.h"

namespace flambeau {

using Scheduler = std::function<Kernel(const Function& body)>;

/// What the functions of one artifact share, in the order of their slots.
struct SharedValues {
  Values weights;
  Values states;  ///< Each is identified by the weight that holds its initial value.

  explicit SharedValues(std::span<const Module> modules);
};

/// Adds the kernels that the function launches to `kernels`.
std::unique_ptr<stored::FunctionT> assemble(const Module& module, const SharedValues& shared,
                                            const Scheduler& scheduler, KernelSet& kernels);

}  // namespace flambeau
