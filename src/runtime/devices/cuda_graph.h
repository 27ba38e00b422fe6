// CUDA graphs, built node by node. Stream capture would be simpler, but during a capture another
// thread's torch.cuda.synchronize() fails, and also invalidates the capture.
#pragma once

#include "runtime/devices/device.h"

namespace flambeau {

/// Calls `launch(blocks, arguments)` for each grid that the call needs.
void for_each_grid(const KernelCall& call, const std::function<void(unsigned, void**)>& launch);

Recording record_cuda_graph(const Work& work);

}  // namespace flambeau
