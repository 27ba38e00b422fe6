#pragma once

namespace flambeau {

/// How many threads this process can keep busy, within its affinity mask and its cgroup's quota.
int usable_processors();

}  // namespace flambeau
