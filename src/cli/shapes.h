// The shapes of the inputs that a command makes up.
#pragma once

#include "abi/container.h"
#include "base/containers.h"

namespace flambeau {

/// Returns a shape for each input. A dynamic size that appears in a `known` shape has that value in
/// the other inputs too. Any other size is as in the export's example.
std::vector<Ints> shapes_of_inputs(const stored::FunctionT& function, const Shapes& known);

}  // namespace flambeau
