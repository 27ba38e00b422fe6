// Bufferization: memory planning that decides which values share memory, and which updates are in
// place.
#pragma once

#include "graph/ir.h"

namespace flambeau {

/// A slot is memory that grows to fit each value put in it, so the plan holds for every size.
struct BufferPlan {
  /// The slot of each parameter of `main`, and of each value that `main` computes. The parameters
  /// have the first slots. A scatter or loop whose result shares its operand's slot works in place.
  ByValue<int> slots;
  int slot_count = 0;
};

/// For a module that has been through `own_results` and `fuse`.
BufferPlan bufferize(const Module& module);

/// Whether the node's results are memory that the runtime owns, as when a call opens the KV cache.
bool returns_borrowed(const Node& node);

/// The operands that hold the initial contents of a node's results, one for each result. The node
/// may overwrite them.
Values overwritten_inputs(const Node& node);

}  // namespace flambeau
