// Compiling a program whose weights are inputs, as torch.compile hands it over.
#pragma once

#include "driver/pipeline.h"

namespace flambeau {

/// Treats the inputs named in `weights` as constants whose values come later. A name maps to true
/// if it is a parameter that `looks_learned`, and so may be quantised. The artifact has two
/// methods: `prepare` takes those inputs, and `main` takes all the module's inputs and then
/// `prepare`'s results. An input stays an ordinary one if it is written to, if its size is dynamic,
/// or if the target is a GPU.
void compile_with_late_weights(Module module, const std::map<std::string, bool>& weights,
                               const CompileOptions& options, OutputFile& file);

/// Whether `quantize` may round a parameter with these float32 values.
bool looks_learned(const Bytes& floats);

/// Differs for any two modules that would compile to different artifacts.
std::string fingerprint(const Module& module);

}  // namespace flambeau
