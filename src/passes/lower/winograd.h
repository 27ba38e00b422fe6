// When a convolution goes by Winograd's method, and which of its squares must not.
#pragma once

#include "graph/builder.h"

namespace flambeau {

/// The side of the squares that is fastest, or zero if the direct way is. `pixels` is the result's
/// [batch, height, width]. The batch has no say, so an image gives the same bits alone as among
/// others.
int64_t winograd_side(const Conv& conv, const Tensor& weight, const Shape& pixels);

/// The convolution of channels-last data, with its channels last too.
Value emit_winograd(Builder& b, const WinogradWindows& windows, const Tensor& data,
                    const Tensor& weight);

/// The values that are compared, rounded or cast to an integer before any contraction mixes them.
/// A last bit may decide what becomes of those, so Winograd's method does not make them.
ValueSet discretised_values(const Function& function);

}  // namespace flambeau
