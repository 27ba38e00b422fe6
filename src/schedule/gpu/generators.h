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

/// Matmuls, and the convolutions that have become matmuls over a view of their windows.
void write_tiled(const Gemm& op, const Tiling& tiling);
void write_tiled(const QuantisedMatmul& op, const Tiling& tiling);
/// Holds the scores of one block of keys at a time.
void write_tiled(const Attention& op, const Tiling& tiling);
void write_tiled(const PagedAttention& op, const Tiling& tiling);
/// For a depthwise convolution, which has too little to share for a tile to pay.
void write_untiled(const Tensor& value, const Tiling& tiling);

/// Parallel forms of the operators that are defined by loops.
void write_parallel(const Scan& op, Writer& w, const Tensors& in, const Array& out);
void write_parallel(const Scatter& op, Writer& w, const Tensors& in, const Array& out);

}  // namespace flambeau::gpu
