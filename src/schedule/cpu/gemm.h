// Multiplies one block of a contraction.
#pragma once

#include "schedule/cpu/result_block.h"

namespace flambeau {

/// Fills the block's totals, for each of its matrices.
void write_gemm(const Tiling& tiling, const Factors& factors, const ResultBlock& block,
                const RowEpilogue& epilogue = {});

}  // namespace flambeau
