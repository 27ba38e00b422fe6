// Branches and loops that the VM runs.
#pragma once

#include "frontend/aten/support/shapes.h"

namespace flambeau::aten {

/// The results of the first side if `condition` holds, and else of the second. Each size on which
/// they differ gets a new symbol.
Values emit_branch(Builder& b, const Expr& condition, const std::vector<Function>& sides);

/// Gives the next carried values, and then any number of values to collect.
using Step = std::function<Tensors(Builder& body, const Expr& step, const Tensors& carried)>;

/// Runs `step` `count` times. Gives the last carried values, and then each collected one, stacked.
/// With `reversed`, the step counts down.
Tensors scan_loop(Builder& b, const Expr& count, const Tensors& initial, const Step& step,
                  bool reversed = false);

}  // namespace flambeau::aten
