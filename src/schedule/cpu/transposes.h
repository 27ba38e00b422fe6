// Pointwise formulas that read an operand transposed.
#pragma once

#include "loops/writer.h"
#include "schedule/axes.h"
#include "schedule/epilogue.h"

namespace flambeau {

/// The expressions of `axes` are the offset and the value of an element. Returns false, and writes
/// nothing, if the formula has no transpose large enough to need tiling.
bool try_transposing(Writer& w, const Axes& axes, const Stores& out, const Expr& work);

}  // namespace flambeau
