// Multiplies one block of a contraction.
#pragma once

#include "schedule/cpu/result_block.h"

namespace flambeau {

/// Fills the block's totals, for each of its matrices.
void write_gemm(const Tiling& tiling, const Factors& factors, const ResultBlock& block,
                const RowEpilogue& epilogue = {});

/// Whether the target has AMX, and the operands are in a format that it multiplies.
bool suits_amx(const Factors& factors, const Target& target);
/// Writes the whole kernel of such a contraction.
void write_amx_gemm(const Tiling& tiling, const Factors& factors, ResultBlock::Plan plan);

}  // namespace flambeau
