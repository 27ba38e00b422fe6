// `flambeau inspect`. It loads no code, so it serves a file for any machine.
#pragma once

#include "cli/call.h"
#include "driver/pipeline.h"

namespace flambeau {

struct InspectOptions {
  bool json = false;
  bool verify = false;
  std::string graph;  ///< The file to draw in.
};

/// A model that is not compiled yet is compiled with `compiler`, in memory.
void inspect(const CallOptions& call, const CompileOptions& compiler,
             const InspectOptions& options);

}  // namespace flambeau
