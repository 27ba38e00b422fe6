// Generators write the final tiled, parallel, vectorised loops of a kernel. A tiled operator's
// generator is declared next to that operator.
#pragma once

#include "base/target.h"
#include "schedule/epilogue.h"
#include "schedule/knobs.h"

namespace flambeau {

/// Any formula: pointwise, reductions, norms and pools.
void write_nest(Writer& w, const Tensor& value, const Stores& out);

/// What the generator of a tiled operator works with.
struct Tiling {
  Writer& w;
  const Tensors& in;
  const Epilogue& epilogue;
  const Target& target;
  Knobs& knobs;
};

}  // namespace flambeau
