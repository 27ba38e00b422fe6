// An export records none of torch.autocast's casts, only the dtype that each operator then gave.
#pragma once

#include <string_view>

#include "base/dtype.h"

namespace flambeau {

/// Whether autocast has cast the float operands of `op` to the dtype of its `result`.
bool autocasts(std::string_view op, DType result);

}  // namespace flambeau
