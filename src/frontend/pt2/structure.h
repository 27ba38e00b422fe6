// Describes how Python nests a call's tensors. docs/artifact.md gives the JSON.
#pragma once

#include "frontend/pt2/graph_importer.h"

namespace flambeau {

/// A leaf that is a literal is part of the description; any other is a tensor of the function.
bool is_literal(const Binding& leaf);

std::string describe_structure(const pt2::Program& program, const Bindings& inputs,
                               const Bindings& outputs);

/// A name for each flat output: its path through named fields, or "output_0".
std::vector<std::string> output_names(const pt2::Tree& outputs);

}  // namespace flambeau
