// CUDA graphs, built node by node. Capturing a stream would be simpler, but a capture makes another
// thread's torch.cuda.synchronize() fail, and is spoiled by it.
#pragma once

#include "runtime/devices/device.h"

namespace flambeau {

/// Calls `launch(blocks, arguments)` for each grid that the call needs.
void for_each_grid(const KernelCall& call, const std::function<void(unsigned, void**)>& launch);

Recording record_cuda_graph(const Work& work);

}  // namespace flambeau
