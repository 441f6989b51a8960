#pragma once

#include <bit>
#include <fstream>
#include <string>

#include "tilewright/core/index.hpp"

namespace tilewright {

/// Data cache sizes in bytes. The defaults apply where the system reports none.
struct Caches {
  Index l1 = Index{32} << 10;
  Index l2 = Index{512} << 10;
  Index l3 = Index{8} << 20;

  /// How many logical CPUs share one L2.
  Index l2_sharers = 1;

  Index l2_share() const { return l2 / l2_sharers; }
};

namespace detail {

/// Counts the set bits of a mask such as "00000000,00000101".
inline Index count_cpus(const std::string& mask) {
  Index count = 0;
  for (const char digit : mask) {
    const std::size_t value = std::string_view("0123456789abcdef").find(digit);
    if (value != std::string_view::npos) count += std::popcount(value);
  }
  return count;
}

[[gnu::cold]] inline Caches read_caches(
    const std::string& folder = "/sys/devices/system/cpu/cpu0/cache") {
  Caches caches;
  for (int index = 0; index < 8; ++index) {
    const std::string cache = folder + "/index" + std::to_string(index);
    int level = 0;
    Index size = 0;
    char unit = 'K';
    std::string type;
    std::string sharers;
    std::ifstream(cache + "/level") >> level;
    std::ifstream(cache + "/size") >> size >> unit;
    std::ifstream(cache + "/type") >> type;
    std::ifstream(cache + "/shared_cpu_map") >> sharers;
    if (size <= 0 || type == "Instruction") continue;

    size <<= unit == 'M' ? 20 : 10;
    if (level == 1) caches.l1 = size;
    if (level == 2) caches.l2 = size;
    if (level == 2) caches.l2_sharers = std::max<Index>(1, count_cpus(sharers));
    if (level == 3) caches.l3 = size;
  }
  return caches;
}

}  // namespace detail

/// This machine's caches.
inline const Caches& caches() {
  static const Caches detected = detail::read_caches();
  return detected;
}

}  // namespace tilewright
