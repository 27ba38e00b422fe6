// Turns the reductions inside an expression into loops that the lanes of a thread group share.
#pragma once

#include "schedule/gpu/thread_group.h"

namespace flambeau::gpu {

/// As `lower_reductions`, for a position that every thread of the block reaches. Each lane gets the
/// results.
Expr reduce_together(ThreadGroup& group, const Expr& e);

}  // namespace flambeau::gpu
