// A weight that a checkpoint stores quantised.
#pragma once

#include "graph/builder.h"

namespace flambeau {

struct StoredWeight {
  std::string codes;  ///< A name from graph/ops/lowered/codes.cc.
  int64_t bias;       ///< What was added to each code, to make it unsigned.
  int64_t depth;
  /// How many elements share a scale: all of a row, or else a multiple of 16.
  int64_t block;
  int64_t super_block;
  bool has_zeros, is_reordered;

  /// The weight, as float32 [batch..., rows, depth]. The operands are those of a Dequantise, except
  /// that the codes are uint8, and four-bit ones come in pairs, the first in the low bits.
  Value dequantise(Builder& b, Tensors parts) const;
};

}  // namespace flambeau
