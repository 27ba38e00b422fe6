// Chooses how a convolution is computed: directly, by Winograd's method, or as a contraction over
// an implicit im2col.
#pragma once

#include "graph/builder.h"

namespace flambeau {

struct ConvolutionPlan {
  const NumberFormat* format;  ///< The format that the operands may be rounded to.
  bool packs_weights;
  bool allows_winograd;
  bool prefers_size;

  /// Whether the format is as good as float32, or close to it.
  bool is_nearly_exact() const { return !format->element || format->splits; }
};

/// The convolution, over channels-last data.
Value lower_convolution(Builder& b, const Conv& conv, const Values& in,
                        const ConvolutionPlan& plan);

}  // namespace flambeau
