// The shapes of the inputs that a command makes up.
#pragma once

#include <map>

#include "abi/container.h"
#include "base/containers.h"

namespace flambeau {

using Shapes = std::map<std::string, Ints>;

/// One for each input. A dynamic size that a `known` shape has is the same in the others, and any
/// other is as in the example.
std::vector<Ints> shapes_of_inputs(const stored::FunctionT& function, const Shapes& known);

}  // namespace flambeau
