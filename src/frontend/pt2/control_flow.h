// PyTorch's higher-order operators: branches, loops, and the wrappers around subgraphs.
#pragma once

#include "frontend/pt2/graph_importer.h"

namespace flambeau {

using HigherOrder = Bindings (*)(GraphImporter&, const pt2::Node&);

/// Null if `op` is not one.
HigherOrder find_higher_order(std::string_view op);

}  // namespace flambeau
