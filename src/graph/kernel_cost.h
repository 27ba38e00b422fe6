// A lower bound on a kernel's work, for profiles.
#pragma once

#include "graph/ir.h"

namespace flambeau {

struct KernelCost {
  Expr operations;  ///< A multiply-add counts as two, and a maths function as one.
  Expr bytes;       ///< Bytes read and written, each counted once.
  DType multiplies = DType::F32;
};

/// The cost of a Fused node's body, from the costs that its operators declare.
KernelCost cost_of(const Function& body);

}  // namespace flambeau
