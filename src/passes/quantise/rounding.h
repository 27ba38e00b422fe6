// Rounds float weights to integers. It is all formulas and operators, which constant folding
// computes once.
#pragma once

#include "graph/builder.h"
#include "passes/quantise/schemes.h"

namespace flambeau {

/// The encoding of weights whose rows have `depth` elements.
Encoding encoding_for(const FormatPair& formats, int64_t depth);

/// The parts of `weight`, whose last axis is K. The integers are not yet packed into words.
Tensors round_weights(Builder& b, const Encoding& encoding, const Tensor& weight);

}  // namespace flambeau
