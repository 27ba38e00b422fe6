#include "base/processors.h"

#include <unistd.h>

#include <climits>

#include "support.h"

namespace flambeau {
namespace {

int quota_with(const std::map<std::string, std::string>& files) {
  const auto root = std::filesystem::temp_directory_path() / cat("flambeau-cgroups-", getpid());
  for (const auto& [name, text] : files) {
    create_directories((root / name).parent_path());
    write_file(root / name, text);
  }
  const int quota = cgroup_quota(root);
  remove_all(root);
  return quota;
}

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

}  // namespace
}  // namespace flambeau
