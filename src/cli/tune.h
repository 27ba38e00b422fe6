// The command `tune`.
#pragma once

#include "cli/call.h"
#include "driver/pipeline.h"

namespace flambeau {

struct TuneOptions {
  std::string records;  ///< Read if it exists, and written after each round.
  double seconds = 60;
};

/// `call.model` is the program to compile.
void tune(const CallOptions& call, const CompileOptions& compiler, const TuneOptions& options);

}  // namespace flambeau
