#include <filesystem>

#include "support/matrix.hpp"
#include "support/process.hpp"
#include "tilewright/runtime/caches.hpp"
#include "tilewright/runtime/cpu_allowance.hpp"
#include "tilewright/runtime/cpu_name.hpp"
#include "tilewright/runtime/topology.hpp"
#include "tilewright/runtime/weight_streams.hpp"

namespace tilewright::test {
namespace {

/// A folder that stands in for the system's files.
class SystemFiles : public ::testing::Test {
 protected:
  ~SystemFiles() override { std::filesystem::remove_all(root); }

  void put(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << '\n';
  }

  std::filesystem::path root = ::testing::TempDir() + "/tilewright-" + std::to_string(getpid());
};

TEST_F(SystemFiles, TheCpusNameKeepsTheFormThatTuningFilesHave) {
  EXPECT_EQ(detail::read_cpu_name(root / "cpuinfo"), "unknown");
  put("cpuinfo", "cpu family\t: 25\nmodel\t\t: 1\nmodel name\t: AMD EPYC  \n\nmodel\t\t: 2");
  EXPECT_EQ(detail::read_cpu_name(root / "cpuinfo"), "AMD EPYC (family 25 model 1)");
  put("cpuinfo", "CPU implementer\t: 0x41\nCPU part\t: 0xd40");
  EXPECT_EQ(detail::read_cpu_name(root / "cpuinfo"), "Arm (implementer 0x41 part 0xd40)");
}

TEST_F(SystemFiles, ThreadsAreBoundNodeByNodeAndCoreByCore) {
  using detail::CpuList;
  put("node/has_cpu", "0-1");
  put("node/node0/cpulist", "0,2,4,6");
  put("node/node1/cpulist", "1,3,5,7");
  for (int cpu = 0; cpu < 8; ++cpu) {
    put("cpu/cpu" + std::to_string(cpu) + "/topology/thread_siblings_list",
        std::to_string(cpu % 4) + "," + std::to_string(cpu % 4 + 4));
  }
  const auto places = [&](const CpuList& allowed, int threads) {
    std::vector<CpuList> all(static_cast<std::size_t>(threads));
    for (int i = 0; i < threads; ++i)
      detail::nth(all, i) = detail::Topology(allowed, root).place_of(i, threads);
    return all;
  };
  const CpuList every{0, 1, 2, 3, 4, 5, 6, 7};
  EXPECT_EQ(places(every, 4), (std::vector<CpuList>{{0, 4}, {2, 6}, {1, 5}, {3, 7}}));
  EXPECT_EQ(places(every, 8)[1], (CpuList{0, 4}));
  EXPECT_EQ(places({0, 1}, 2), (std::vector<CpuList>{{0}, {1}}));
  EXPECT_EQ(places(every, 2), std::vector<CpuList>(2));   // Others may be using the machine.
  EXPECT_EQ(places({0, 2}, 2), std::vector<CpuList>(2));  // No place is better than another.
  EXPECT_EQ(places({0, 1, 9}, 3), std::vector<CpuList>(3));
}

TEST(WeightStreams, TheProbeTakesAClearWinnerAndIgnoresNoise) {
  const auto chosen = [](Index time_of_one) {
    return detail::fastest_streams([&, calls = std::make_shared<int>()](const auto& streams) {
      const bool is_disturbed = ++*calls < 8 && streams.count == 1;
      return is_disturbed ? 9000 : streams.count == 1 ? time_of_one : 1000;
    });
  };
  EXPECT_EQ(chosen(900).count, 1);
  EXPECT_EQ(chosen(990).count, 4);
  EXPECT_GT(detail::probe_streams().count, 0);
}

TEST_F(SystemFiles, TheTightestCgroupV2QuotaCountsRoundedUp) {
  EXPECT_EQ(detail::cgroup_quota(root), INT_MAX);
  put("proc/self/cgroup", "0::/pod/app");
  put("sys/fs/cgroup/pod/app/cpu.max", "max 100000");
  EXPECT_EQ(detail::cgroup_quota(root), INT_MAX);
  put("sys/fs/cgroup/pod/cpu.max", "250000 100000");
  EXPECT_EQ(detail::cgroup_quota(root), 3);
}

TEST_F(SystemFiles, AContainersCgroupV1QuotaIsFoundAtTheTop) {
  put("proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/0123");
  put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(detail::cgroup_quota(root), INT_MAX);
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000");
  EXPECT_EQ(detail::cgroup_quota(root), 1);
}

TEST_F(SystemFiles, CachesAreReadAndMissingOnesAssumed) {
  const auto cache = [&](const std::string& folder, const char* level, const char* type,
                         const char* size) {
    put(folder + "/level", level);
    put(folder + "/type", type);
    put(folder + "/size", size);
    put(folder + "/shared_cpu_map", "00000001,00000001");
  };
  cache("index0", "1", "Data", "48K");
  cache("index1", "1", "Instruction", "64K");
  cache("index2", "2", "Unified", "2048K");
  const Caches caches = detail::read_caches(root);
  EXPECT_EQ(caches.l1, 48 << 10);
  EXPECT_EQ(caches.l2_share(), 1 << 20);
  EXPECT_EQ(caches.l3, Caches{}.l3);
}

TEST(AllowedCpus, FollowTheAffinityMask) {
  EXPECT_TRUE(holds_in_child([] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(static_cast<std::size_t>(sched_getcpu()), &one);
    return sched_setaffinity(0, sizeof one, &one) == 0 && allowed_cpus() == 1;
  }));
}

}  // namespace
}  // namespace tilewright::test
