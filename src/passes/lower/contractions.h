// What the lowerings of matmuls and of convolutions share.
#pragma once

#include "graph/builder.h"

namespace flambeau {

/// With fewer columns, most of a register tile would be padding, and a plain reduction is faster.
inline constexpr int64_t kFewestColumns = 3;

/// Multiplies the parts of two encoded operands. If it `packs`, the right one goes into panels
/// first, as a CPU needs.
Value emit_contraction(Builder& b, Contraction op, const Tensors& left, Tensors right, bool packs,
                       const Tensors& ends = {});

}  // namespace flambeau
