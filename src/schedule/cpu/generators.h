// One generator for each kind of kernel. Each writes its final loops directly.
#pragma once

#include "base/target.h"
#include "schedule/epilogue.h"
#include "schedule/knobs.h"

namespace flambeau {

/// Any formula: pointwise, reductions, norms and pools.
void write_nest(Writer& w, const Tensor& value, const Array& out);

/// What the generator of a tiled operator works with.
struct Tiling {
  Writer& w;
  const Tensors& in;
  const Epilogue& epilogue;
  const Target& target;
  Knobs& knobs;
};

/// Matmuls, and the convolutions that have become matmuls over a view of their windows.
void write_tiled(const PackedMatmul& op, const Tiling& tiling);
void write_tiled(const QuantisedMatmul& op, const Tiling& tiling);
void write_tiled(const WinogradProduct& op, const Tiling& tiling);
void write_tiled(const DepthwiseConv& op, const Tiling& tiling);
/// Holds the scores of one block of keys at a time.
void write_tiled(const Attention& op, const Tiling& tiling);
void write_tiled(const PagedAttention& op, const Tiling& tiling);

}  // namespace flambeau
