// What the lowerings of matmuls and of convolutions share.
#pragma once

#include "graph/builder.h"

namespace flambeau {

/// With fewer columns, most of a register tile would be padding, and a plain reduction is faster.
inline constexpr int64_t kFewestColumns = 3;

/// The parts of one operand of a product of floats, with K along `axis`. The elements are rounded
/// to the format, and zeros fill out the last word, but they are not packed.
Tensors rounded_parts(const NumberFormat& format, const Tensor& x, int64_t axis);
/// The same, packed into words, as the right operand is.
Tensors packed_parts(const NumberFormat& format, const Tensor& x, int64_t axis);

/// Multiplies two encoded operands, each given as its parts (integers, scales and so on). With
/// `packs`, the right operand is first packed into panels, as a CPU needs.
Value emit_contraction(Builder& b, Contraction op, const Tensors& left, Tensors right, bool packs,
                       const Tensors& ends = {});

}  // namespace flambeau
