// Chooses how a convolution is computed.
#pragma once

#include "passes/lower/multiplier.h"

namespace flambeau {

/// The convolution, over channels-last data.
Value lower_convolution(Builder& b, const Conv& conv, const Values& in, Multiplier multiplier,
                        bool allows_winograd);

}  // namespace flambeau
