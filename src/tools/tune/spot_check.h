// Compares a sample of the elements that a kernel has just computed with the reference schedule's.
#pragma once

#include "base/target.h"
#include "graph/ir.h"
#include "runtime/devices/library.h"

namespace flambeau {

class SpotCheck {
 public:
  /// For the body of a Fused node that ends in a formula.
  SpotCheck(const Function& body, const Target& target);

  /// `kernel` is a schedule of that body, and has just run with the arguments in `call`.
  bool passes(const Kernel& kernel, const KernelCall& call) const;

 private:
  double tolerance_;  ///< Relative to the largest magnitude.
  Kernel sampler_;
  Library library_;
};

}  // namespace flambeau
