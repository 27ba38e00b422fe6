// The processors that code can be generated for.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace flambeau {

enum class Backend : uint8_t { Cpu, Cuda, OpenCl };

struct Target {
  std::string name;
  std::string processor, features;  ///< As LLVM spells them.
  int vector_bytes = 0;
  int vector_registers = 0;
  Backend backend = Backend::Cpu;

  bool is_gpu() const { return backend != Backend::Cpu; }
  bool is_arm() const { return name == "aarch64"; }
  bool has_avx512() const { return processor == "x86-64-v4"; }
  bool has_bfloat16_dot() const { return features.find("bf16") != std::string::npos; }
};

/// Parses "host", "cuda", "opencl", or a list such as "x86-64-v3,x86-64-v4". The most capable
/// target comes first.
std::vector<Target> parse_targets(std::string_view list);

/// Cpu for a name that is not known.
Backend backend_of(std::string_view name);

/// Whether this processor runs code for the named target.
bool host_supports(std::string_view name);

}  // namespace flambeau
