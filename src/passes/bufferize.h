// Bufferization: memory planning that decides which values share memory, and which updates are in
// place.
#pragma once

#include "graph/ir.h"

namespace flambeau {

/// A slot is memory that grows to fit each value put in it, so the plan holds for every size.
struct BufferPlan {
  /// For each parameter of `main` and each value that it computes. The parameters come first.
  /// A scatter or loop whose result has its operand's slot works in place.
  ByValue<int> slots;
  int slot_count = 0;
};

/// For a module that has been through `own_results` and `fuse`.
BufferPlan bufferize(const Module& module);

/// Whether it returns borrowed memory, as a call that opens the KV cache does.
bool returns_borrowed(const Node& node);

/// The operands that a node starts its results from, one for each result, and may overwrite.
Values overwritten_inputs(const Node& node);

}  // namespace flambeau
