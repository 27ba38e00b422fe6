#include "base/resources.h"

#include <unistd.h>

#include <climits>

#include "support.h"

namespace flambeau {
namespace {

using Files = std::map<std::string, std::string>;

int64_t limit_with(const Files& files, auto limit) {
  const auto root = std::filesystem::temp_directory_path() / cat("flambeau-cgroups-", getpid());
  for (const auto& [name, text] : files) {
    create_directories((root / name).parent_path());
    write_file(root / name, text);
  }
  const int64_t found = limit(root);
  remove_all(root);
  return found;
}

int64_t quota_with(const Files& files) { return limit_with(files, cgroup_quota); }
int64_t memory_with(const Files& files) { return limit_with(files, cgroup_memory_limit); }

TEST(CgroupQuota, IsTheTightestOnThePathToOurGroup) {
  EXPECT_EQ(quota_with({{"proc/self/cgroup", "0::/system.slice/a.service\n"},
                        {"sys/fs/cgroup/other.slice/cpu.max", "100000 100000\n"},
                        {"sys/fs/cgroup/system.slice/cpu.max", "250000 100000\n"},
                        {"sys/fs/cgroup/system.slice/a.service/cpu.max", "max 100000\n"}}),
            3);
}

TEST(CgroupQuota, IsFoundInAContainerOfVersionOne) {
  EXPECT_EQ(quota_with({{"proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n"},
                        {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n"},
                        {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}),
            2);
}

TEST(CgroupQuota, MayBeAbsent) { EXPECT_EQ(quota_with({{"proc/self/cgroup", "0::/\n"}}), INT_MAX); }

TEST(CgroupMemory, IsTheTightestLimitOfEitherVersion) {
  EXPECT_EQ(memory_with({{"proc/self/cgroup", "0::/pod/box\n"},
                         {"sys/fs/cgroup/pod/memory.max", "3000000000\n"},
                         {"sys/fs/cgroup/pod/box/memory.high", "4000000000\n"},
                         {"sys/fs/cgroup/pod/box/memory.max", "max\n"}}),
            3'000'000'000);
  EXPECT_EQ(memory_with({{"proc/self/cgroup", "4:cpu:/other\n3:memory:/docker/abc\n"},
                         {"sys/fs/cgroup/memory/memory.limit_in_bytes", "536870912\n"}}),
            536'870'912);
  EXPECT_EQ(memory_with({{"proc/self/cgroup", "0::/\n"}}), INT64_MAX);
}

}  // namespace
}  // namespace flambeau
