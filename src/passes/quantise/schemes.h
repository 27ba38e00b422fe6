// The number formats of the activations and the weights, for each choice of `quantize`.
#pragma once

#include <span>

#include "base/quantisation.h"
#include "base/target.h"
#include "graph/ir.h"

namespace flambeau {

struct FormatPair {
  const NumberFormat *activations, *weights;
  Rotation rotation = Rotation::None;
  /// The length of each scaled block should be a multiple of this.
  int64_t block_multiple = kPanelWidth;
  int64_t longest_block = 128;

  /// The length of block that wastes least time on rows of `depth` elements.
  int64_t block_for(int64_t depth) const;
  /// The same activations, with weights that are finely rotated and then stored as these codes.
  FormatPair storing(std::string_view codes) const;
};

/// The formats that most of the targets have an instruction for.
FormatPair formats_for(Quantisation quantize, std::span<const Target> targets);
/// The format of the activations that weights of this encoding are multiplied by.
const NumberFormat* activations_for(const Encoding& weights);
/// The time of one multiply-add in these formats, relative to float32.
double cost_of_product(const FormatPair& formats, const Target& target);

}  // namespace flambeau
