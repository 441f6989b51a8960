#pragma once

#include <climits>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>

#include "tilewright/runtime/topology.hpp"

namespace tilewright {
namespace detail {

/// The CPUs' worth of time that one cgroup's folder allows, rounded up; INT_MAX if unlimited.
[[gnu::cold]] inline int quota_in(const std::string& folder) {
  Index quota = 0;
  Index period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return INT_MAX;
  return static_cast<int>(std::min<Index>(ceil_div(quota, period), INT_MAX));
}

/// The tightest quota on this process's cgroups (v1 or v2) and their ancestors. Walking up also
/// finds a container's own quota, which is mounted at the top whatever the cgroup is called.
[[gnu::cold]] inline int cgroup_quota(const std::string& root = "") {
  int cpus = INT_MAX;
  std::ifstream memberships(root + "/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    std::string hierarchy;
    std::string controllers;
    std::string path;
    std::istringstream fields(line);
    std::getline(fields, hierarchy, ':');
    std::getline(fields, controllers, ':');
    std::getline(fields, path);
    const bool limits_cpu = ("," + controllers + ",").find(",cpu,") != std::string::npos;
    if (!controllers.empty() && !limits_cpu) continue;

    const std::string mount = root + (limits_cpu ? "/sys/fs/cgroup/cpu" : "/sys/fs/cgroup");
    for (; path.starts_with('/'); path.resize(path.rfind('/'))) {
      cpus = std::min(cpus, quota_in(mount + path));
    }
    cpus = std::min(cpus, quota_in(mount));
  }
  return cpus;
}

inline int affinity_count() {
  const std::size_t count = own_cpus().size();
  return static_cast<int>(count > 0 ? count : std::thread::hardware_concurrency());
}

}  // namespace detail

/// How many CPUs this process may keep busy, by its affinity mask and its cgroup quota.
inline int allowed_cpus() {
  return std::max(1, std::min(detail::affinity_count(), detail::cgroup_quota()));
}

}  // namespace tilewright
