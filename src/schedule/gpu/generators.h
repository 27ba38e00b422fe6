// One generator for each kind of kernel, as for a CPU. A task is a block of kBlockThreads threads.
#pragma once

#include "schedule/epilogue.h"

namespace flambeau::gpu {

/// Any formula: pointwise, gathers, reductions, norms and pools.
void write_rows(Writer& w, const Tensor& value, const Array& out);

/// What the generator of a tiled operator works with.
struct Tiling {
  Writer& w;
  const Tensors& in;
  const Epilogue& epilogue;
};

void write_tiled(const Contraction& op, const Tiling& tiling);
void write_tiled(const Attention& op, const Tiling& tiling);
void write_tiled(const PagedAttention& op, const Tiling& tiling);
/// Only a CPU's keys are split. These keep the two above from being taken for them.
void write_tiled(const SplitAttention& op, const Tiling& tiling) = delete;
void write_tiled(const SplitPagedAttention& op, const Tiling& tiling) = delete;
/// For a tiled operator that has no generator here, such as a depthwise convolution, which reuses
/// too little for a tile to pay.
void write_untiled(const Tensor& value, const Tiling& tiling);

/// Parallel forms of the operators that are defined by loops.
void write_parallel(const Scan& op, Writer& w, const Tensors& in, const Array& out);
void write_parallel(const Scatter& op, Writer& w, const Tensors& in, const Array& out);

}  // namespace flambeau::gpu
