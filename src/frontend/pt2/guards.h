// The conditions on inputs that an export records beside its graph.
#pragma once

#include "frontend/pt2/graph_importer.h"

namespace flambeau {

/// One of the user's flat inputs.
struct UserInput {
  std::string name;
  Binding binding;
  const pt2::TensorMeta* meta;  ///< Null unless it is a tensor.
};

/// Adds an assertion for each guard, and for each range of a derived size.
void assert_guards(Builder& b, const pt2::Program& program, const std::vector<UserInput>& inputs,
                   const SymbolTable& symbols, Obstacles& obstacles);

}  // namespace flambeau
