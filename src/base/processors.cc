#include "base/processors.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdint>
#include <fstream>

namespace flambeau {
namespace {

int allowed_processors() {
  std::array<cpu_set_t, 16> mask{};  // Each holds 1,024 processors; Linux allows 8,192.
  const bool is_known = sched_getaffinity(0, sizeof(mask), mask.data()) == 0;
  return is_known ? CPU_COUNT_S(sizeof(mask), mask.data()) : 1;
}

/// Without a quota, version 2 of cgroups says "max" and version 1 says -1.
int64_t quota_in(const std::filesystem::path& group) {
  int64_t quota = 0, period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? (quota + period - 1) / period : INT_MAX;
}

}  // namespace

// Each line is "number:controllers:path", and version 2 names no controller. A container may have
// its own group mounted in the root's place, which the walk up the path ends at.
int cgroup_quota(const std::filesystem::path& root) {
  int64_t least = INT_MAX;
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(lines, number, ':') &&
                                              std::getline(lines, controllers, ':') &&
                                              std::getline(lines, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) {
      continue;
    }
    std::filesystem::path group = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    least = std::min(least, quota_in(group));
    for (const std::filesystem::path& child : std::filesystem::path(path).relative_path()) {
      least = std::min(least, quota_in(group /= child));
    }
  }
  return static_cast<int>(least);
}

int usable_processors() { return std::min(allowed_processors(), cgroup_quota()); }

}  // namespace flambeau
