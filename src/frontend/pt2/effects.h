// The side effects of an export's nodes, and so which nodes are needed. An archive has no operator
// schemas, so this goes by names.
#pragma once

#include <set>

#include "frontend/pt2/program.h"

namespace flambeau {

/// How many of the node's last arguments are `out=` tensors, or lists of them.
size_t out_argument_count(const pt2::Node& node);

/// The nodes whose results are used, or that have side effects. Adds the names that they and the
/// outputs use to `live`.
std::vector<const pt2::Node*> needed_nodes(const pt2::Graph& graph, std::set<std::string>& live);

}  // namespace flambeau
