// Pointwise formulas that read some operand across the order that it is stored in.
#pragma once

#include "loops/writer.h"
#include "schedule/axes.h"

namespace flambeau {

/// The expressions of `axes` are the offset and the value of an element. False, with nothing
/// written, if the formula transposes nothing that is large enough to need tiles.
bool try_transposing(Writer& w, const Axes& axes, const Array& out, const Expr& work);

}  // namespace flambeau
