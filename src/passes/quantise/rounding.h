// Rounds float weights to integers. The rounding is emitted as graph nodes, which constant folding
// then computes once.
#pragma once

#include "graph/builder.h"
#include "passes/quantise/schemes.h"

namespace flambeau {

/// The operator that gives `weight` back from its rounded parts. `axis` is K.
Dequantise dequantise_for(const FormatPair& formats, const Value& weight, int64_t axis);

/// The operands of `op`: the integers, scales and so on of `weight`.
Tensors round_weights(Builder& b, const Dequantise& op, const Tensor& weight);

/// The part Sums, from integers that are not packed.
Tensor sums_of_blocks(const Encoding& encoding, const Tensor& integers);

}  // namespace flambeau
