// One generator for each kind of kernel. Each writes its final loops directly.
#pragma once

#include "base/target.h"
#include "graph/ops/winograd.h"

namespace flambeau {

/// Writes the epilogue and the store for one element of a tiled operator's result.
using Sink = std::function<void(const Index& at, const Expr& element)>;

/// Any formula: pointwise, reductions, norms and pools.
void write_nest(Writer& w, const Tensor& value, const Array& out);

/// Matmuls, and the convolutions that have become matmuls over a view of their windows.
void write_tiled(Writer& w, const PackedMatmul& op, const Tensors& in, const Sink& sink,
                 const Target& target);

void write_tiled(Writer& w, const WinogradProduct& op, const Tensors& in, const Sink& sink,
                 const Target& target);

void write_tiled(Writer& w, const DepthwiseConv& op, const Tensors& in, const Sink& sink,
                 const Target& target);

/// Holds the scores of one block of keys at a time.
void write_tiled(Writer& w, const Attention& op, const Tensors& in, const Sink& sink,
                 const Target& target);

}  // namespace flambeau
