#pragma once

#include <span>

#include "tilewright/core/index.hpp"

namespace tilewright::schedule::detail {

/// One of several products that run in one launch.
struct GroupLoad {
  Index group = 0;
  Index cost = 0;
  Index workers = 1;  ///< The number of workers to divide it among.
};

/// Puts the groups in running order, and says how finely each is to be divided.
///
/// The largest go first. A group stays in one piece if the work after it can keep the other workers
/// busy meanwhile, so only the last few and the very large pay for being divided.
inline void balance_groups(std::span<GroupLoad> groups, Index workers) {
  std::sort(groups.begin(), groups.end(), [](const GroupLoad& x, const GroupLoad& y) {
    return x.cost != y.cost ? x.cost > y.cost : x.group < y.group;
  });
  Index after = 0;
  for (const GroupLoad& load : groups) after += load.cost;
  for (GroupLoad& load : groups) {
    after -= load.cost;
    const Index each = std::max<Index>(after / workers, 1);
    load.workers = std::clamp<Index>(ceil_div(load.cost, each), 1, workers);
  }
}

}  // namespace tilewright::schedule::detail
