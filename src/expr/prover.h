// Proves inequalities between indices from the ranges of their variables.
#pragma once

#include "expr/polynomial.h"

namespace flambeau {

/// Sound but not complete: false says nothing. A divisor that may be zero is taken as positive,
/// since a size is only divided by where there are elements to index.
bool prove_nonnegative(const Polynomial& p);

}  // namespace flambeau
