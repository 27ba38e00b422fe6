// Weighs a layer's rounding by the importance of its input channels, as AWQ does. A channel's
// weights are multiplied by a scale before they are rounded, and its activations are divided by it.
// The product is the same, but a channel with a large scale is rounded more finely.
//
// Rotation spreads the error evenly over the scaled channels. The layer's error is then least if
// each scale is the square root of the channel's activations over its weights, both taken as root
// mean squares.
#pragma once

#include "passes/lower/layer.h"

namespace flambeau {

/// What calibration adds up over its calls, as float64 [experts..., channels + 1]: the squares of
/// each channel's activations, and then the number of rows. The layer must have one group.
Tensor activation_totals(const Layer& layer);

/// [experts..., channels]. An expert that has had no rows gets scales of one.
Value channel_scales(Builder& b, const Layer& layer, const Tensor& totals);

}  // namespace flambeau
