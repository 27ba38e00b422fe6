// CUDA graphs, built node by node. Stream capture would be simpler, but during a capture another
// thread's torch.cuda.synchronize() fails, and also invalidates the capture.
#pragma once

#include "runtime/devices/device.h"

namespace flambeau {

Recording record_cuda_graph(const Work& work);

}  // namespace flambeau
