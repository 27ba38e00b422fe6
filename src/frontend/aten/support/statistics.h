// Reductions that several converter files share. Each keeps its axes, with size one.
#pragma once

#include "frontend/aten/support/indexing.h"

namespace flambeau::aten {

/// These widen half types, and leave the rounding to the caller.
Tensor sum(const Tensor& x, const Ints& axes);
Tensor vector_norm(const Tensor& x, const Ints& axes, double p);
/// In float64, as PyTorch has it: the squares of float32 numbers may overflow or vanish.
Tensor variance(const Tensor& x, const Ints& axes, double correction = 0);

/// The argument `self`, cast to the argument `dtype` or to the dtype of `out=`. Without either,
/// integers become int64.
Tensor accumulated(Args& args);
/// Drops `axes` unless the argument `keepdim` is set.
Tensor keep_or_drop(Args& args, const Tensor& reduced, const Ints& axes);

}  // namespace flambeau::aten
