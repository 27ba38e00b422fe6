// Chooses how a convolution is computed.
#pragma once

#include "passes/multiplier.h"

namespace flambeau {

/// The convolution, over channels-last data. A constant weight may take a form that would cost too
/// much to make on each call.
Value lower_convolution(Builder& b, const Conv& conv, const Values& in, Multiplier multiplier,
                        bool has_constant_weight);

}  // namespace flambeau
