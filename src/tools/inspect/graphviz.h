// Draws a compiled model as a DOT graph.
#pragma once

#include "abi/container.h"

namespace flambeau {

/// The launches and calls of each method and what flows between them, for Graphviz. Weights are
/// left out.
std::string draw(const stored::VariantT& variant);

}  // namespace flambeau
