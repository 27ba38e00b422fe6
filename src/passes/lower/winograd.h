// When a convolution goes by Winograd's method, and which of its tiles must not.
#pragma once

#include "graph/builder.h"
#include "graph/ops/lowered/winograd.h"

namespace flambeau {

/// What Winograd's method is weighed by, in float32 multiply-adds.
struct WinogradCosts {
  double filter = 8;  ///< To fetch one element of a filter, or to make it.
  double direct = 1;  ///< One multiply-add of the direct way.
};

/// The side of the tiles that is fastest, or zero if the direct way is. `pixels` is the result's
/// [batch, height, width]. The batch has no say, so an image gives the same bits alone as among
/// others.
int64_t winograd_side(const Conv& conv, const Tensor& weight, const Shape& pixels,
                      const WinogradCosts& costs = {});

/// [9, filters, channels]
Tensor filters_by_tap(const Tensor& weight);

/// The convolution of channels-last data, with its channels last too.
Value emit_winograd(Builder& b, const WinogradWindows& op, const Tensor& data,
                    const Tensor& weight);
/// The same, from the parts of the weight as [9, filters, entries], which stay as they are.
Value emit_compact_winograd(Builder& b, const WinogradWindows& op, const Tensor& data,
                            const Tensor& weight, Encoding encoding, const Tensors& taps);

/// The values that are compared, rounded or cast to an integer before any contraction mixes them.
/// A last bit may decide what becomes of those, so Winograd's method does not make them.
ValueSet discretised_values(const Function& function);

}  // namespace flambeau
