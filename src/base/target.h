// The processors that code can be generated for.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/dot_instruction.h"
#include "base/isa.h"

namespace flambeau {

enum class Backend : uint8_t { Cpu, Cuda, OpenCl };

struct Target {
  std::string name;
  std::string processor, features;  ///< As LLVM spells them.
  IsaExtensions needs = 0;
  int vector_bytes = 0;  ///< On a GPU, a thread's widest load, if we emit vector loads.
  int vector_registers = 0;
  /// The data caches of one core, on the smallest processors in common use that have this target.
  int64_t l1_bytes = 0, l2_bytes = 0;
  /// Types that have no instruction here are emulated with plain arithmetic.
  std::vector<DotInstruction> dots = {};
  Backend backend = Backend::Cpu;

  bool is_gpu() const { return backend != Backend::Cpu; }
  /// Whether loop IR's Shuffle may be used.
  bool has_warps() const { return backend == Backend::Cuda; }
  bool is_arm() const { return (needs & kNeon) != 0; }
  bool has_amx() const { return (needs & kAmx) != 0; }
  /// Null if there is none.
  const DotInstruction* find_dot(DotTypes types) const;
};

/// Parses "host", "cuda", "opencl", or a list such as "x86-64-v3,x86-64-v4". The most capable
/// target comes first. On a processor with AMX, "host" is two targets: with it, and without.
std::vector<Target> parse_targets(std::string_view list);
/// The most capable target that this process can run without asking Linux.
inline Target host_target() { return parse_targets("host").back(); }

/// Returns Cpu for an unknown name.
Backend backend_of(std::string_view name);

/// Whether this processor runs code for the named target. If the target needs AMX, this asks Linux
/// for it.
bool host_supports(std::string_view name);

}  // namespace flambeau
