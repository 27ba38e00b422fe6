// Rounds float weights to integers. The rounding is emitted as graph nodes, which constant folding
// then computes once.
#pragma once

#include "graph/builder.h"
#include "passes/quantise/schemes.h"

namespace flambeau {

/// The encoding of weights whose rows have `depth` elements.
Encoding encoding_for(const FormatPair& formats, int64_t depth);

/// The encoded parts (integers, scales and so on) of `weight`, whose last axis is K. The integers
/// are not yet packed into words.
Tensors round_weights(Builder& b, const Encoding& encoding, const Tensor& weight);

}  // namespace flambeau
