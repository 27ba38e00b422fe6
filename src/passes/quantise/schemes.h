// What each choice of `quantize` multiplies, and which layers it leaves alone.
#pragma once

#include <span>

#include "base/target.h"
#include "graph/ir.h"

namespace flambeau {

struct FormatPair {
  const NumberFormat *activations, *weights;
};

/// The names that `quantize` takes.
std::vector<std::string_view> quantisation_names();

/// The formats for one of those names that most of the targets have an instruction for.
FormatPair formats_for(std::string_view quantize, std::span<const Target> targets);
/// The time that one of their multiply-adds takes, beside one of float32.
double cost_of_product(const FormatPair& formats, const Target& target);

/// Shell patterns for the names of modules. One that matches a module also takes those inside it.
struct ModulePatterns {
  std::vector<std::string> patterns = {};

  bool has(const Node& node) const;
  /// Throws an InputError for a pattern that no node of any module matches.
  void require_used(std::span<const Module> modules) const;
};

}  // namespace flambeau
