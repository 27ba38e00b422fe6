// What a kernel must do at the least, for profiles.
#pragma once

#include "graph/ir.h"

namespace flambeau {

struct KernelCost {
  Expr operations;  ///< A multiply-add is two, and a call is one.
  Expr bytes;       ///< Read and written, each once.
  DType multiplies = DType::F32;
};

/// Of the body of a Fused node, from what its operators declare.
KernelCost cost_of(const Function& body);

}  // namespace flambeau
