#pragma once

#include <functional>

#include "tilewright/device/graph/stage_launch.hpp"
#include "tilewright/device/workers.hpp"

namespace tilewright::detail {

/// One entry of a recording: a node, or a call that runs between two launches.
struct Recorded {
  GraphArrays arrays;
  GraphNode* node;
  std::function<Status()> call;
  Index after;  ///< How many of the entries must have ended before it begins.
  std::span<const std::byte> state;
  bool only_checks = false;  ///< If so, it does not really write its arrays.
};

/// A recording as it runs on some number of threads: its launches, and their memory.
class GraphLayout {
 public:
  /// It borrows the entries' nodes and calls.
  static Result<GraphLayout> of(std::span<const Recorded> entries, int threads) {
    GraphLayout layout;
    layout.threads_ = threads;
    std::vector<Placement> placements = layout.place(entries);
    TILEWRIGHT_TRY(layout.allocate());
    layout.make_launches(entries, placements);
    return layout;
  }

  /// Whether it is for these threads, and still has room for every node.
  bool serves(int threads) const {
    return threads == threads_ && std::ranges::all_of(varying_, [](const auto& own) {
             return own.first->needs().fits_in(own.second);
           });
  }

  /// Runs everything. After an error or an exception, it must not be run again.
  Status run(const Context& context) {
    for (Segment& segment : segments_) {
      const auto facts = [&] {
        std::vector<double> bytes(1);
        segment.launch.count_bytes(bytes);
        return CallFacts{"graph", {}, 1, "none", "none", "graph", "graph", 0, bytes[0]};
      };
      TILEWRIGHT_TRY(with_workers(context, segment.launch.workers(), 0, memory_.data(), facts,
                                  [&](const Workers& workers, std::byte* memory) {
                                    segment.launch.run(workers, memory + own_offset_, own_bytes_);
                                  }));
      if (segment.then != nullptr) TILEWRIGHT_TRY((*segment.then)());
    }
    return {};
  }

  /// Calls `visit(launch, whether a call follows it)` for each launch. Some may have no workers.
  void for_each_launch(const auto& visit) const {
    for (const Segment& segment : segments_) visit(segment.launch, segment.then != nullptr);
  }

  Index bytes() const { return memory_.size(); }

 private:
  struct Segment {
    StageLaunch launch;
    const std::function<Status()>* then;
  };

  struct Placement {
    NodeNeeds needs;
    Index counters = 0;
    std::size_t region = 0;
  };

  /// Memory that nodes take turns to share.
  struct Region {
    Index bytes = 0;
    Index last_entry = -1;
    Index offset = 0;
  };

  /// Gives each node its own counters, and a region whose last user will have ended by then.
  std::vector<Placement> place(std::span<const Recorded> entries) {
    std::vector<Placement> placements(entries.size());
    regions_.emplace_back();
    for (Index number = 0; number < std::ssize(entries); ++number) {
      const Recorded& entry = nth(entries, number);
      if (entry.node == nullptr) continue;
      auto& [needs, counters, region] = nth(placements, number);
      needs = entry.node->needs();
      if (needs.varies) {  // Leave room to grow, so that few replays need a new layout.
        for (Index* bytes : {&needs.counter_bytes, &needs.shared_bytes, &needs.own_bytes})
          *bytes = 2 * *bytes + cache_line_bytes;
        varying_.emplace_back(entry.node, needs);
      }
      counters = std::exchange(counter_bytes_, counter_bytes_ + whole_lines(needs.counter_bytes));
      own_bytes_ = std::max(own_bytes_, whole_lines(needs.own_bytes));
      if (needs.shared_bytes == 0) continue;
      while (region < regions_.size() && regions_[region].last_entry >= entry.after) ++region;
      if (region == regions_.size()) regions_.emplace_back();
      regions_[region] = {std::max(regions_[region].bytes, whole_lines(needs.shared_bytes)),
                          number};
    }
    return placements;
  }

  static Index whole_lines(Index bytes) { return round_up(bytes, cache_line_bytes); }

  Status allocate() {
    own_offset_ = counter_bytes_;
    for (Region& region : regions_)
      region.offset = std::exchange(own_offset_, own_offset_ + region.bytes);
    Result<Buffer> memory = Buffer::allocate(own_offset_ + threads_ * own_bytes_ + cache_line_bytes,
                                             "a graph's scratch memory");
    if (memory.ok()) memory_ = std::move(*memory);
    return memory.status();
  }

  void make_launches(std::span<const Recorded> entries, std::span<const Placement> placements) {
    std::vector<Stage> stages;
    std::vector<Index> stages_before(entries.size() + 1);  // Those of earlier launches count as 0.
    for (std::size_t i = 0; i < entries.size(); ++i) {
      const Recorded& entry = entries[i];
      if (entry.node == nullptr) {
        segments_.push_back({{std::exchange(stages, {}), threads_}, &entry.call});
        std::fill_n(stages_before.begin(), i + 1, 0);
        continue;
      }
      const auto& [needs, counters, region] = placements[i];
      Index after = nth(stages_before, entry.after);
      for (int number = 0; number < std::ssize(needs.tasks); ++number) {
        if (nth(needs.tasks, number) == 0) continue;
        stages.push_back({entry.node, number, nth(needs.tasks, number), after,
                          memory_.data() + counters, memory_.data() + regions_[region].offset,
                          entry.state});
        after = std::ssize(stages);
      }
      stages_before[i + 1] = std::ssize(stages);
    }
    segments_.push_back({{std::move(stages), threads_}, nullptr});
  }

  int threads_ = 0;
  std::vector<Segment> segments_;
  std::vector<std::pair<const GraphNode*, NodeNeeds>> varying_;

  // The memory holds the nodes' counters, then the regions, and then each worker's own part.
  Buffer memory_;
  Index counter_bytes_ = 0;
  std::vector<Region> regions_;
  Index own_offset_ = 0;
  Index own_bytes_ = 0;
};

}  // namespace tilewright::detail
