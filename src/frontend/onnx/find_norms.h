// Finds the norms that an exporter has taken apart, as all did before opset 17.
#pragma once

#include "graph/ir.h"

namespace flambeau::onnx {

/// Replaces `(x - mean(x)) / sqrt(variance + epsilon)`, and the same without the mean, with a
/// LayerNorm. That is one kernel where the pieces are four, and its scale and shift fuse into it.
/// Also finds each GroupNorm, whose reshapes would keep an image from being channels-last.
Function find_norms(const Function& function);

}  // namespace flambeau::onnx
