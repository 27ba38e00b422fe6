// The call that a tool measures or checks.
#pragma once

#include "runtime/vm/session.h"

namespace flambeau {

/// Makes one call, on the same inputs each time.
using Workload = std::function<std::vector<OutputTensor>(Session&)>;

}  // namespace flambeau
