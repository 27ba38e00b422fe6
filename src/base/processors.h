// How many cores this process may use.
#pragma once

#include <filesystem>

namespace flambeau {

/// How many threads this process can keep busy, within its affinity mask and its cgroups' quotas.
int usable_processors();

/// The tightest CPU quota of this process's cgroup and its ancestors, in whole processors; INT_MAX
/// if there is none. /proc and /sys are looked for under `root`.
int cgroup_quota(const std::filesystem::path& root = "/");

}  // namespace flambeau
