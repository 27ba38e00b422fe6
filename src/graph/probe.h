// Values inside a program that are to be looked at.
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
