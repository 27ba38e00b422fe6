// Named intermediate values of a program, for debugging.
#pragma once

#include "graph/ir.h"

namespace flambeau {

struct Probe {
  std::string name;
  Value value;  ///< Of the main function, outside any region.
  Origin origin;
};

using Probes = std::vector<Probe>;

}  // namespace flambeau
