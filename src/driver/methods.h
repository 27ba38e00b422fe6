// Several programs as the methods of one artifact.
#pragma once

#include "graph/ir.h"

namespace flambeau {

/// Throws an InputError if Python could not call a method of that name.
void require_method_name(const std::string& name);

/// Gives each module its name. Where one writes to a weight whose memory another has too, they
/// share that state, as they would in PyTorch. Equal weights are stored once in any case.
std::vector<Module> as_methods(std::vector<std::pair<std::string, Module>> programs);

/// Sets Constant::is_multiplied, so that a table which one method looks up and another multiplies
/// by is stored once.
void find_tied_weights(std::span<Module> methods);

}  // namespace flambeau
