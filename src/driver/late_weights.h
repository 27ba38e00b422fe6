// Compiling a program whose weights are inputs, as torch.compile hands it over.
#pragma once

#include "driver/pipeline.h"

namespace flambeau {

/// Treats the named inputs as constants whose values come later. Each name maps to whether it is a
/// parameter that `looks_learned`, and so may be quantised. The artifact has two methods:
/// `prepare` takes those inputs, and `main` takes all of the module's and then prepare's results.
/// An input that is written, or has no fixed size, is left out of them, as is any for a GPU.
void compile_with_late_weights(Module module, const std::map<std::string, bool>& weights,
                               const CompileOptions& options, OutputFile& file);

/// Whether `quantize` may round a parameter with these float32 values.
bool looks_learned(const Bytes& floats);

/// Differs for any two modules that would compile to different artifacts.
std::string fingerprint(const Module& module);

}  // namespace flambeau
