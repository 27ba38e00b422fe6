// Decides when a convolution uses Winograd's method, and which tiles fall back to direct sums.
#pragma once

#include "graph/builder.h"
#include "graph/ops/lowered/winograd.h"

namespace flambeau {

/// The cost model for choosing Winograd's method, in units of float32 multiply-adds.
struct WinogradCosts {
  double filter = 8;  ///< To load or compute one element of a filter.
  double direct = 1;  ///< One multiply-add of a direct convolution.
};

/// The side of the fastest Winograd tile, or zero if a direct convolution is faster. `pixels` is
/// the result's [batch, height, width]. The batch size is ignored, so an image gives bit-identical
/// results alone and in a batch.
int64_t winograd_side(const Conv& conv, const Tensor& weight, const Shape& pixels,
                      const WinogradCosts& costs = {});

/// [9, filters, channels]
Tensor filters_by_tap(const Tensor& weight);

/// The convolution of channels-last data, with its channels last too.
Value emit_winograd(Builder& b, const WinogradWindows& op, const Tensor& data,
                    const Tensor& weight);
/// As `emit_winograd`, but the filters are stored untransformed, and transformed on each call.
/// `taps` are the parts of the encoded weight, each [9, filters, entries].
Value emit_compact_winograd(Builder& b, const WinogradWindows& op, const Tensor& data,
                            const Tensor& weight, Encoding encoding, const Tensors& taps);

/// The values that are compared, rounded or cast to an integer before they reach another
/// contraction. A change in the last bit could flip such a result, so Winograd's method is not used
/// for them.
ValueSet discretised_values(const Function& function);

}  // namespace flambeau
