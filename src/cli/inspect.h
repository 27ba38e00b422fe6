// `flambeau inspect`. It loads no code, so it works on a file that was compiled for any machine.
#pragma once

#include "cli/call.h"
#include "driver/pipeline.h"

namespace flambeau {

struct InspectOptions {
  bool json = false;
  bool verify = false;
  std::string graph;  ///< Where to write the Graphviz graph.
};

/// A model that is not compiled yet is compiled with `compiler`, in memory.
void inspect(const CallOptions& call, const CompileOptions& compiler,
             const InspectOptions& options);

}  // namespace flambeau
