// One generator for each kind of kernel, as for a CPU. A task is a block of threads.
#pragma once

#include "schedule/epilogue.h"
#include "schedule/gpu/lanes.h"

namespace flambeau::gpu {

/// Any formula: pointwise, gathers, reductions, norms and pools.
void write_rows(const Context& context, const Tensor& value, const Array& out);

/// What the generator of a tiled operator works with.
struct Tiling : Context {
  const Tensors& in;
  const Epilogue& epilogue;
};

void write_tiled(const Contraction& op, const Tiling& tiling);
void write_tiled(const Attention& op, const Tiling& tiling);
void write_tiled(const SplitAttention& op, const Tiling& tiling);
void write_tiled(const PagedAttention& op, const Tiling& tiling);
void write_tiled(const SplitPagedAttention& op, const Tiling& tiling);
/// For a tiled operator that has no generator here, such as a depthwise convolution, which reuses
/// too little for a tile to pay.
void write_untiled(const Tensor& value, const Tiling& tiling);

/// Parallel forms of the operators that are defined by loops.
void write_parallel(const Scan& op, const Context& context, const Tensors& in, const Arrays& out);
void write_parallel(const Scatter& op, const Context& context, const Tensors& in,
                    const Arrays& out);
void write_parallel(const Quantise& op, const Context& context, const Tensors& in,
                    const Arrays& out);
void write_parallel(const Argsort& op, const Context& context, const Tensors& in,
                    const Arrays& out);

}  // namespace flambeau::gpu
