#include "base/resources.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <fstream>

#include "base/text.h"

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

/// cgroups v2 has a hard limit, and a lower one past which the process is heavily throttled.
int64_t memory_limit_in(const std::filesystem::path& group) {
  int64_t least = INT64_MAX;
  for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
    if (int64_t bytes = 0; std::ifstream(group / name) >> bytes) least = std::min(least, bytes);
  }
  return least;
}

// Each line of /proc/self/cgroup is "number:controllers:path", and v2 names no controller. A
// container may have its own group mounted as the root, so every level of the path is checked.
int64_t tightest_limit(const std::filesystem::path& root, const std::string& controller,
                       int64_t (*limit_in)(const std::filesystem::path&)) {
  int64_t least = INT64_MAX;
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(lines, number, ':') &&
                                              std::getline(lines, controllers, ':') &&
                                              std::getline(lines, path);) {
    const bool is_version_1 = !controllers.empty();
    if (is_version_1 &&
        cat(",", controllers, ",").find(cat(",", controller, ",")) == std::string::npos) {
      continue;
    }
    std::filesystem::path group = root / "sys/fs/cgroup" / (is_version_1 ? controller : "");
    least = std::min(least, limit_in(group));
    for (const std::filesystem::path& child : std::filesystem::path(path).relative_path()) {
      least = std::min(least, limit_in(group /= child));
    }
  }
  return least;
}

}  // namespace

int cgroup_quota(const std::filesystem::path& root) {
  return static_cast<int>(std::min<int64_t>(tightest_limit(root, "cpu", quota_in), INT_MAX));
}

int64_t cgroup_memory_limit(const std::filesystem::path& root) {
  return tightest_limit(root, "memory", memory_limit_in);
}

int usable_processors() { return std::min(allowed_processors(), cgroup_quota()); }

int64_t usable_memory() {
  const int64_t page = sysconf(_SC_PAGESIZE);
  int64_t all_pages = 0, resident_pages = 0, file_pages = 0;
  std::ifstream("/proc/self/statm") >> all_pages >> resident_pages >> file_pages;
  const int64_t limit = std::min(sysconf(_SC_PHYS_PAGES) * page, cgroup_memory_limit());
  return limit - (resident_pages - file_pages) * page;
}

}  // namespace flambeau
