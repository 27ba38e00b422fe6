// Queues of work. Nothing in one runs until it must, so whoever forgets to wait reads old data.
#pragma once

#include <cuda.h>

#include <functional>
#include <mutex>
#include <span>

namespace emulator {

/// Held by every entry point.
std::unique_lock<std::recursive_mutex> lock();

/// An error unless this thread has a context.
CUresult in_context();

/// Work that is `eager` is done as soon as nothing is before it, which is the worst time to free.
CUresult enqueue(CUstream stream, std::function<void()> work, bool eager = false);
/// Only a chain is taken: each node must depend on the one before it.
CUresult add_node(CUgraphNode* node, CUgraph graph, std::span<const CUgraphNode> dependencies,
                  std::function<void()> work);
bool is_captured(CUstream stream);
void wait_for(CUstream stream);
/// Does all the work of every stream.
void wait_for_all();

}  // namespace emulator
