// How many cores and how much memory this process may use, in a container or outside one.
#pragma once

#include <cstdint>
#include <filesystem>

namespace flambeau {

/// How many threads this process can keep busy, within its affinity mask and its cgroups' quotas.
int usable_processors();
/// The bytes that this process may still allocate, within the machine's memory and its cgroups'
/// limits. Mapped files do not count as used.
int64_t usable_memory();

/// The tightest CPU quota of this process's cgroup and its ancestors, in whole processors; INT_MAX
/// if there is none. /proc and /sys are looked for under `root`.
int cgroup_quota(const std::filesystem::path& root = "/");
/// The same for memory, in bytes; INT64_MAX if there is none.
int64_t cgroup_memory_limit(const std::filesystem::path& root = "/");

}  // namespace flambeau
