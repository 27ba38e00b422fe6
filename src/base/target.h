// The processors that code can be generated for.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"

namespace flambeau {

enum class Backend : uint8_t { Cpu, Cuda, OpenCl };

/// An instruction that multiplies the narrow elements packed into each 32-bit lane, and adds up
/// their products. Where a target has none for two types, they are multiplied one by one.
struct DotInstruction {
  DType left, right;  ///< Of the elements.
  int lanes;
  std::string_view intrinsic;  ///< LLVM's name for it.
  bool accumulates;            ///< Whether it also takes the sum to add to, as its first operand.
};

struct Target {
  std::string name;
  std::string processor, features;  ///< As LLVM spells them.
  int vector_bytes = 0;
  int vector_registers = 0;
  /// The data caches of one core, on the smallest processors in common use that have this target.
  int64_t l1_bytes = 0, l2_bytes = 0;
  std::vector<DotInstruction> dots = {};
  Backend backend = Backend::Cpu;

  bool is_gpu() const { return backend != Backend::Cpu; }
  bool is_arm() const { return name == "aarch64"; }
  bool has_avx512() const { return processor == "x86-64-v4"; }
  /// Null if there is none.
  const DotInstruction* find_dot(DType left, DType right) const;
};

/// Parses "host", "cuda", "opencl", or a list such as "x86-64-v3,x86-64-v4". The most capable
/// target comes first.
std::vector<Target> parse_targets(std::string_view list);

/// Cpu for a name that is not known.
Backend backend_of(std::string_view name);

/// Whether this processor runs code for the named target.
bool host_supports(std::string_view name);

}  // namespace flambeau
