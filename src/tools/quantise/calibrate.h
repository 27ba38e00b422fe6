// Four-bit weights, calibrated on samples: the rounding is weighted by each input channel's
// importance, and the layers that harm the outputs most get six bits.
#pragma once

#include "driver/options.h"
#include "graph/ir.h"
#include "tools/quantise/samples.h"

namespace flambeau {

/// As `compile`. Throws an InputError unless `options.quantize` has four-bit weights.
void compile_calibrated(std::vector<Module> modules, const CompileOptions& options,
                        const Samples& samples, OutputFile& file);

}  // namespace flambeau
