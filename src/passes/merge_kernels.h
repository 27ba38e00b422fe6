// What the passes that run after `fuse` share.
#pragma once

#include <functional>

#include "graph/ir.h"

namespace flambeau {

/// Takes a kernel, and a later one whose only operand it computes. `is_last_use` says that nothing
/// else still reads that operand. Returns whether it has moved the consumer's work to the producer.
using MergeRule = std::function<bool(Node& producer, const Node& consumer, bool is_last_use)>;

/// Offers each such pair to the rule, and removes the consumers that it merges.
void merge_into_producers(Function& function, const MergeRule& rule);

}  // namespace flambeau
