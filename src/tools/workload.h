// The call that a tool measures or checks.
#pragma once

#include "runtime/vm/session.h"

namespace flambeau {

/// Makes one call, on the same inputs each time.
using Workload = std::function<std::vector<OutputTensor>(Session&)>;

inline OutputTensor copy_of(const TensorView& view) {
  OutputTensor copy{{}, view.dtype, view.shape};
  copy.memory.reserve(view.bytes());
  view.copy_to(copy.memory.data());
  return copy;
}

}  // namespace flambeau
