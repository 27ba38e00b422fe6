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

/// Whether the node's layer has totals of that shape. They may be of another use of its weight.
bool has_totals_like(const Node& node, const Tensor& totals);

/// The layer again, with its channels scaled, and its weight rounded for `op`. An expert that has
/// had no rows is not scaled.
Value emit_weighted(Builder& b, const Node& node, Dequantise op, const Tensor& totals);

}  // namespace flambeau
