// Multiplies one block of a contraction.
#pragma once

#include "schedule/cpu/result_block.h"

namespace flambeau {

/// Fills the block's totals, for each of its matrices.
void write_gemm(const Tiling& tiling, const Factors& factors, const ResultBlock& block,
                const RowEpilogue& epilogue = {});

/// The instruction with which the target's AMX multiplies these operands. Null if there is none.
const DotInstruction* amx_instruction(const Factors& factors, const Target& target);
/// How AMX computes such a contraction. The result refers to the arguments.
ResultBlock::Method amx_method(const Tiling& tiling, const Factors& factors,
                               const DotInstruction& instruction, ResultBlock::Plan plan);

}  // namespace flambeau
