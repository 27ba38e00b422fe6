// Generators write the final tiled, parallel, vector loops of a kernel. That of a tiled operator is
// declared beside the operator.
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

}  // namespace flambeau
