// Multiplies one block of a packed matmul.
#pragma once

#include "schedule/cpu/result_block.h"

namespace flambeau {

/// Fills the block's totals, for each of its matrices.
void multiply_packed(const Tiling& tiling, const ResultBlock& block,
                     const RowEpilogue& epilogue = {});

}  // namespace flambeau
