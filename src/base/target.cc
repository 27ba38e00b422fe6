#include "base/target.h"

#include <algorithm>

#include "base/containers.h"
#include "base/error.h"

namespace flambeau {
namespace {

const std::vector<Target>& known_targets() {
  static const std::vector<Target> targets{
      {"x86-64-v4-bf16", "x86-64-v4", "+avx512vnni,+avx512bf16", 64, 32},
      {"x86-64-v4-vnni", "x86-64-v4", "+avx512vnni", 64, 32},
      {"x86-64-v4", "x86-64-v4", "", 64, 32},
      {"x86-64-v3", "x86-64-v3", "", 32, 16},
      {"aarch64", "generic", "+neon", 16, 32},
      {.name = "cuda", .backend = Backend::Cuda},
      {.name = "opencl", .backend = Backend::OpenCl},
  };
  return targets;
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
#ifdef __aarch64__
  return name == "aarch64";
#else
  if (name == "x86-64-v3") return __builtin_cpu_supports("x86-64-v3");
  if (name == "x86-64-v4") return __builtin_cpu_supports("x86-64-v4");
  if (name == "x86-64-v4-vnni") {
    return host_supports("x86-64-v4") && __builtin_cpu_supports("avx512vnni");
  }
  return name == "x86-64-v4-bf16" && host_supports("x86-64-v4-vnni") &&
         __builtin_cpu_supports("avx512bf16");
#endif
}

}  // namespace flambeau
