// Multiplies one block of a contraction.
#pragma once

#include "schedule/cpu/result_block.h"

namespace flambeau {

/// Fills the block's totals, for each of its matrices.
void write_gemm(const Tiling& tiling, const Factors& factors, const ResultBlock& block,
                const RowEpilogue& epilogue = {});

/// The instruction with which the target's AMX multiplies these operands. Null if there is none.
const DotInstruction* amx_instruction(const Factors& factors, const Target& target);
/// Writes the whole kernel of such a contraction.
void write_amx_gemm(const Tiling& tiling, const Factors& factors, const DotInstruction& instruction,
                    ResultBlock::Plan plan);

}  // namespace flambeau
