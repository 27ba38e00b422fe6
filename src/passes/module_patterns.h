// Chooses nodes by the name of the module that they came from.
#pragma once

#include <span>

#include "graph/ir.h"

namespace flambeau {

/// Glob patterns for the names of modules. A pattern that matches a module also matches its
/// submodules.
struct ModulePatterns {
  std::vector<std::string> patterns = {};

  bool has(const Node& node) const;
  /// Throws an InputError for a pattern that no node of any module matches.
  void require_used(std::span<const Module> modules) const;
};

}  // namespace flambeau
