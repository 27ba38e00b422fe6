// The processors that code can be generated for.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace flambeau {

struct Target {
  std::string name;
  std::string processor, features;  ///< As LLVM spells them.
  int vector_bytes = 0;
  int vector_registers = 0;

  bool has_bfloat16_dot() const { return features.find("bf16") != std::string::npos; }
};

/// Parses a list such as "x86-64-v3,x86-64-v4" or "host". The most capable target comes first.
std::vector<Target> parse_targets(std::string_view list);

/// Whether this processor runs code for the named target.
bool host_supports(std::string_view name);

}  // namespace flambeau
