// Proves inequalities between indices from the ranges of their variables.
#pragma once

#include "expr/polynomial.h"

namespace flambeau {

/// Sound but not complete: false means only that no proof was found. A divisor that may be zero is
/// assumed to be positive, since an index is only divided by a size if there are elements to index.
bool prove_nonnegative(const Polynomial& p);

}  // namespace flambeau
