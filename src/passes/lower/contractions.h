// What the lowerings of matmuls and of convolutions share.
#pragma once

#include "graph/builder.h"

namespace flambeau {

/// With fewer columns, most of a register tile would be padding, and a plain reduction is faster.
inline constexpr int64_t kFewestColumns = 3;

/// Both operands of a product of floats, in the format. K is the last axis of `left`.
std::pair<Tensor, Tensor> encode_factors(const NumberFormat& format, const Tensor& left,
                                         const Tensor& right, int64_t right_axis);

/// Multiplies two encoded operands, each given as its parts (integers, scales and so on). With
/// `packs`, the right operand is first packed into panels, as a CPU needs.
Value emit_contraction(Builder& b, Contraction op, const Tensors& left, Tensors right, bool packs,
                       const Tensors& ends = {});

}  // namespace flambeau
