// Several programs as the methods of one artifact.
#pragma once

#include "graph/ir.h"

namespace flambeau {

/// Throws an InputError if Python could not call a method of that name.
void require_method_name(const std::string& name);

/// Gives each module its name. If one module writes to a weight whose memory another module also
/// holds, they share that state, as they would in PyTorch. Equal weights are stored once in any
/// case.
std::vector<Module> as_methods(std::vector<std::pair<std::string, Module>> programs);

/// Sets Constant::is_multiplied, so that a tied embedding is stored once when one method looks it
/// up and another uses it in a matmul.
void find_tied_weights(std::span<Module> methods);

}  // namespace flambeau
