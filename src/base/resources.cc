#include "base/resources.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdio>
#include <memory>
#include <span>

#include "base/containers.h"
#include "base/text.h"

namespace flambeau {
namespace {

int allowed_processors() {
  std::array<cpu_set_t, 16> mask{};  // Each holds 1,024 processors; Linux allows 8,192.
  const bool is_known = sched_getaffinity(0, sizeof(mask), mask.data()) == 0;
  return is_known ? CPU_COUNT_S(sizeof(mask), mask.data()) : 1;
}

/// Empty if there is no such file. The kernel's files do not know their own size.
std::string text_in(const std::filesystem::path& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "re"), std::fclose);
  std::string text;
  for (int c = 0; file && (c = std::fgetc(file.get())) != EOF;) text += static_cast<char>(c);
  return text;
}

/// The number at that position in the file, or zero if there is none.
int64_t number_in(const std::filesystem::path& path, size_t position = 0) {
  const std::vector<std::string> words = split_text(text_in(path), ' ');
  return position < words.size() ? std::strtoll(words[position].c_str(), nullptr, 10) : 0;
}

/// Without a quota, version 2 of cgroups says "max" and version 1 says -1.
int64_t quota_in(const std::filesystem::path& group) {
  int64_t quota = number_in(group / "cpu.max"), period = number_in(group / "cpu.max", 1);
  if (quota == 0) {
    quota = number_in(group / "cpu.cfs_quota_us");
    period = number_in(group / "cpu.cfs_period_us");
  }
  return quota > 0 && period > 0 ? (quota + period - 1) / period : INT_MAX;
}

/// cgroups v2 has a hard limit, and a lower one past which the process is heavily throttled.
int64_t memory_limit_in(const std::filesystem::path& group) {
  int64_t least = INT64_MAX;
  for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
    if (const int64_t bytes = number_in(group / name); bytes > 0) least = std::min(least, bytes);
  }
  return least;
}

// Each line of /proc/self/cgroup is "number:controllers:path", and v2 names no controller. A
// container may have its own group mounted as the root, so every level of the path is checked.
int64_t tightest_limit(const std::filesystem::path& root, const std::string& controller,
                       int64_t (*limit_in)(const std::filesystem::path&)) {
  int64_t least = INT64_MAX;
  for (const std::string& line : split_text(text_in(root / "proc/self/cgroup"), '\n')) {
    const std::vector<std::string> fields = split_text(line, ':');
    if (fields.size() < 3) continue;
    const std::string path = join(std::span(fields).subspan(2), ":");
    const bool is_version_1 = !fields[1].empty();
    if (is_version_1 && !contains(split_text(fields[1], ','), controller)) continue;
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
  const int64_t resident_pages = number_in("/proc/self/statm", 1),
                file_pages = number_in("/proc/self/statm", 2);
  const int64_t limit = std::min(sysconf(_SC_PHYS_PAGES) * page, cgroup_memory_limit());
  return limit - (resident_pages - file_pages) * page;
}

}  // namespace flambeau
