// An error budget: each layer gets the fastest format that keeps the outputs close to float32's.
#pragma once

#include "driver/options.h"
#include "graph/ir.h"
#include "tools/quantise/samples.h"

namespace flambeau {

/// As `compile`, but no output of a sample has a `relative_error` above `max_error`. The file
/// records the largest. Throws an InputError if `options.quantize` is set.
void compile_within(double max_error, std::vector<Module> modules, CompileOptions options,
                    const Samples& samples, OutputFile& file);

}  // namespace flambeau
