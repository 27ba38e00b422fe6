#include "base/target.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <algorithm>
#include <cstdlib>

#include "base/containers.h"
#include "base/error.h"

namespace flambeau {
namespace {

constexpr DotInstruction kPmaddwd256{DType::I16, DType::I16, 8, "llvm.x86.avx2.pmadd.wd", false};
constexpr DotInstruction kPmaddwd512{DType::I16, DType::I16, 16, "llvm.x86.avx512.pmaddw.d.512",
                                     false};
constexpr DotInstruction kVpdpwssd{DType::I16, DType::I16, 16, "llvm.x86.avx512.vpdpwssd.512",
                                   true};
constexpr DotInstruction kVdpbf16ps{DType::BF16, DType::BF16, 16,
                                    "llvm.x86.avx512bf16.dpbf16ps.512", true};

const std::vector<Target>& known_targets() {
  constexpr int64_t kKiB = 1024;
  static const std::vector<Target> targets{
      {"x86-64-v4-bf16",
       "x86-64-v4",
       "+avx512vnni,+avx512bf16",
       64,
       32,
       32 * kKiB,
       1024 * kKiB,
       {kVpdpwssd, kVdpbf16ps}},
      {"x86-64-v4-vnni", "x86-64-v4", "+avx512vnni", 64, 32, 32 * kKiB, 1024 * kKiB, {kVpdpwssd}},
      {"x86-64-v4", "x86-64-v4", "", 64, 32, 32 * kKiB, 1024 * kKiB, {kPmaddwd512}},
      {"x86-64-v3", "x86-64-v3", "", 32, 16, 32 * kKiB, 512 * kKiB, {kPmaddwd256}},
      {"aarch64", "generic", "+neon", 16, 32, 64 * kKiB, 1024 * kKiB},
      {.name = "cuda", .backend = Backend::Cuda},
      {.name = "opencl", .backend = Backend::OpenCl},
  };
  return targets;
}

/// The most capable target that this processor runs, or "" if it runs none. It asks CPUID itself:
/// __builtin_cpu_supports finds no features on processors that are neither Intel's nor AMD's.
std::string_view detect_target() {
#ifdef __x86_64__
  struct Registers {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  };
  const auto cpuid = [](unsigned leaf, unsigned subleaf = 0) {
    Registers r;
    __get_cpuid_count(leaf, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx);
    return r;
  };
  const auto has = [](unsigned word, unsigned bits) { return (word & bits) == bits; };
  const Registers basic = cpuid(1), extended = cpuid(7);
  if (!has(basic.ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) ||
      !has(extended.ebx, bit_AVX2 | bit_BMI | bit_BMI2) || !has(cpuid(0x80000001).ecx, bit_LZCNT)) {
    return "";
  }
  // XCR0 says which registers the operating system saves.
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xE6;
  unsigned saved = 0;  // NOLINT(misc-const-correctness): the instruction writes it.
  asm("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  if (!has(saved, kYmmState)) return "";
  if (!has(saved, kZmmState) ||
      !has(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL)) {
    return "x86-64-v3";
  }
  if (!has(extended.ecx, bit_AVX512VNNI)) return "x86-64-v4";
  return has(cpuid(7, 1).eax, bit_AVX512BF16) ? "x86-64-v4-bf16" : "x86-64-v4-vnni";
#else
  return "aarch64";
#endif
}

/// Whether a processor that runs the first of two CPU targets also runs the second.
bool includes(std::string_view better, std::string_view other) {
  const auto position = [](std::string_view name) {
    return std::ranges::find(known_targets(), name, &Target::name);
  };
  return better == other ||
         (position(better) < position(other) && position(other) <= position("x86-64-v3"));
}

std::string resolve(const std::string& name) {
  for (const Target& target : known_targets()) {
    if (name == "host" ? host_supports(target.name) : name == target.name) return target.name;
  }
  if (name == "host") throw UnsupportedError("this processor lacks AVX2 and FMA (x86-64-v3)");
  throw UnsupportedError(cat("unknown target '", name, "': use host, ",
                             join(known_targets(), ", ", [](const Target& t) { return t.name; })));
}

}  // namespace

const DotInstruction* Target::find_dot(DType left, DType right) const {
  for (const DotInstruction& instruction : dots) {
    if (instruction.left == left && instruction.right == right) return &instruction;
  }
  return nullptr;
}

std::vector<Target> parse_targets(std::string_view list) {
  std::vector<std::string> names;
  std::istringstream items(cat(list, ","));
  for (std::string name; std::getline(items, name, ',');) names.push_back(resolve(name));
  std::vector<Target> targets = known_targets();
  std::erase_if(targets, [&](const Target& target) { return !contains(names, target.name); });
  if (targets.size() > 1 && targets.back().is_gpu()) {
    throw UnsupportedError(cat("the target ", targets.back().name,
                               " lays its weights out in its own way, and cannot share a file"));
  }
  return targets;
}

Backend backend_of(std::string_view name) {
  const auto found = std::ranges::find(known_targets(), name, &Target::name);
  return found == known_targets().end() ? Backend::Cpu : found->backend;
}

bool host_supports(std::string_view name) {
  static const std::string_view detected = detect_target();
  static const char* const cap = std::getenv("FLAMBEAU_TEST_CPU");  // See docs/testing.md.
  return includes(detected, name) && (cap == nullptr || includes(cap, name));
}

}  // namespace flambeau
