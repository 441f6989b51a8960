#pragma once

#include <sched.h>

#include <array>
#include <fstream>
#include <string>
#include <vector>

#include "tilewright/core/index.hpp"

// Which CPUs share a core or a NUMA node, and where a pool's threads belong among them.

namespace tilewright::detail {

using CpuList = std::vector<int>;

/// Reads a file that holds a list such as "0-3,8". A missing file gives an empty list.
[[gnu::cold]] inline CpuList read_list(const std::string& path) {
  CpuList numbers;
  std::ifstream file(path);
  for (int first = 0; file >> first; file.ignore()) {
    int last = first;
    if (file.peek() == '-') file.ignore() >> last;
    for (int number = first; number <= last; ++number) numbers.push_back(number);
  }
  return numbers;
}

inline Index numa_nodes() {
  static const Index count = std::ssize(read_list("/sys/devices/system/node/has_cpu"));
  return std::max<Index>(count, 1);
}

/// Some CPUs, in the order in which threads take them: node by node, and with the hyperthreads of a
/// core next to each other. Neighbouring threads then read neighbouring slices of a weight from one
/// node, and a launch with half as many tasks as threads has one on each core.
class Topology {
 public:
  /// `allowed` must be sorted.
  [[gnu::cold]] explicit Topology(const CpuList& allowed,
                                  const std::string& folder = "/sys/devices/system") {
    CpuList left = allowed;
    const auto take = [&](CpuList wanted) {
      std::erase_if(wanted, [&](int cpu) { return std::erase(left, cpu) == 0; });
      return wanted;
    };
    for (const int node : read_list(folder + "/node/has_cpu")) {
      const std::size_t before = places_.size();
      for (const int cpu : read_list(folder + "/node/node" + std::to_string(node) + "/cpulist")) {
        if (std::find(left.begin(), left.end(), cpu) == left.end()) continue;
        const CpuList core = take(read_list(folder + "/cpu/cpu" + std::to_string(cpu) +
                                            "/topology/thread_siblings_list"));
        places_.insert(places_.end(), core.size(), core);
        cores_ += core.empty() ? 0 : 1;
      }
      nodes_ += places_.size() > before ? 1 : 0;
    }
    if (!left.empty()) places_.clear();  // The system does not describe them all.
  }

  /// Returns the CPUs to bind one of a pool's threads to, or none to leave it to the system.
  /// Threads are bound only if their places differ, and if the pool fills every core: a smaller
  /// pool probably shares the machine.
  CpuList place_of(int thread, int threads) const {
    const Index cpus = std::ssize(places_);
    if (threads < cores_ || threads > cpus || (nodes_ == 1 && cores_ == cpus)) return {};
    return nth(places_, thread * cpus / threads);
  }

 private:
  std::vector<CpuList> places_;  ///< For each CPU, those of its core.
  Index cores_ = 0;
  Index nodes_ = 0;
};

/// The CPUs that this thread may run on.
inline CpuList own_cpus() {
  CpuList cpus;
#ifdef __linux__
  std::array<cpu_set_t, 8> sets{};  // One set holds only 1024 CPUs.
  if (sched_getaffinity(0, sizeof sets, sets.data()) != 0) return cpus;
  for (std::size_t cpu = 0; cpu < 8 * sizeof sets; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof sets, sets.data())) cpus.push_back(static_cast<int>(cpu));
  }
#endif
  return cpus;
}

/// Restricts this thread to `cpus`, unless there are none or the system refuses.
inline void bind_to([[maybe_unused]] const CpuList& cpus) {
#ifdef __linux__
  std::array<cpu_set_t, 8> sets{};
  for (const int cpu : cpus) CPU_SET_S(static_cast<std::size_t>(cpu), sizeof sets, sets.data());
  if (!cpus.empty()) sched_setaffinity(0, sizeof sets, sets.data());
#endif
}

}  // namespace tilewright::detail
