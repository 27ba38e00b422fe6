// Rounds float weights to integers. It is all formulas and operators, which constant folding
// computes once.
#pragma once

#include "graph/builder.h"
#include "passes/quantise/schemes.h"

namespace flambeau {

/// The encodings of activations and of weights, for rows of `depth` elements.
std::pair<Encoding, Encoding> encodings_for(const FormatPair& formats, int64_t depth);

/// The parts of `weight`, whose last axis is K. The integers are loose: not yet in words.
Tensors round_weights(Builder& b, const Encoding& encoding, const Tensor& weight);

/// What the parts of a matrix stand for, with their integers loose or in words.
Tensor restore_weights(const Encoding& encoding, const Tensors& parts, const Shape& shape);

/// The integers and the scales of activations, as images. `depth` is the channels of one group.
Tensors quantise_activations(Builder& b, const Encoding& encoding, const Tensor& image,
                             int64_t depth);

}  // namespace flambeau
