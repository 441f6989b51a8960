#pragma once

#include <map>
#include <span>
#include <vector>

#include "tilewright/tile/quantized/encoded.hpp"

namespace tilewright::detail {

/// Maps quantisation groups of any size and order to storage, and to the multiply's order along K.
///
/// A slot is the `granule` weights that a format decodes with one scale. A group fills whole slots,
/// and what is left of it shares one with other groups' remainders, so no padding is stored. The
/// multiply visits such a slot once for each group, with zeros as the others' activations.
struct Arrangement {
  /// One unit of the multiply's depth: a stored block, and the scales to read it with.
  struct Visit {
    Index block;
    std::array<i32, 2> groups;  ///< The group of each half of the block.
  };

  std::vector<i32> stored;  ///< The column at each place of the blocks, or -1.
  std::vector<i32> order;   ///< The column at each depth of the visits, or -1.
  std::vector<Visit> visits;

  /// `group_of` gives each column a group below `groups`.
  Arrangement(std::span<const i32> group_of, Index groups, Index granule) : granule_(granule) {
    std::vector<std::vector<i32>> members(static_cast<std::size_t>(groups));
    for (i32 column = 0; const i32 group : group_of) nth(members, group).push_back(column++);

    std::vector<Slot> slots;
    Remainders remainders;
    for (i32 group = 0; group < groups; ++group) {
      Part rest{group, nth(members, group)};
      while (rest.size() >= granule) slots.push_back({rest.take(granule)});
      if (rest.size() > 0) remainders.emplace(rest.size(), rest);
    }
    const auto whole = std::ssize(slots);
    while (!remainders.empty()) slots.push_back(fill_slot(remainders));
    // A block's slots are visited together, so pair up slots with equally many parts.
    std::stable_sort(slots.begin() + whole, slots.end(),
                     [](const Slot& x, const Slot& y) { return x.size() < y.size(); });

    const auto slots_per_block = static_cast<std::size_t>(formats::unit_depth / granule);
    if (slots.size() % slots_per_block != 0) slots.push_back({{slots.back().back().group, {}}});
    for (std::size_t i = 0; i < slots.size(); i += slots_per_block)
      add_block(std::span(slots).subspan(i, slots_per_block));
  }

 private:
  /// Some columns of one group.
  struct Part {
    i32 group;
    std::span<const i32> columns;

    Index size() const { return std::ssize(columns); }

    Part take(Index count) {
      const Part taken{group, columns.first(static_cast<std::size_t>(count))};
      columns = columns.subspan(taken.columns.size());
      return taken;
    }
  };
  using Slot = std::vector<Part>;
  using Remainders = std::multimap<Index, Part, std::greater<>>;

  /// Fills a slot with the largest remainders that fit. If none fits, the smallest is split.
  Slot fill_slot(Remainders& remainders) const {
    Slot slot;
    for (Index room = granule_; room > 0 && !remainders.empty(); room -= slot.back().size()) {
      const auto fitting = remainders.lower_bound(room);
      Part part =
          remainders.extract(fitting != remainders.end() ? fitting : std::prev(fitting)).mapped();
      slot.push_back(part.take(std::min(room, part.size())));
      if (part.size() > 0) remainders.emplace(part.size(), part);
    }
    return slot;
  }

  void add_block(std::span<const Slot> slots) {
    const Index block = std::ssize(stored) / formats::unit_depth;
    const std::size_t count = std::max(slots.front().size(), slots.back().size());
    const Index first_visit = std::ssize(visits);
    for (std::size_t i = 0; i < count; ++i) {
      const auto group = [&](const Slot& slot) { return slot[std::min(i, slot.size() - 1)].group; };
      visits.push_back({block, {group(slots.front()), group(slots.back())}});
    }
    stored.resize(stored.size() + formats::unit_depth, -1);
    order.resize(visits.size() * formats::unit_depth, -1);
    for (const Slot& slot : slots) {
      Index place = (&slot - slots.data()) * granule_;
      for (Index visit = first_visit; const Part& part : slot) {
        std::ranges::copy(part.columns, stored.begin() + block * formats::unit_depth + place);
        std::ranges::copy(part.columns, order.begin() + visit++ * formats::unit_depth + place);
        place += part.size();
      }
    }
  }

  Index granule_;
};

}  // namespace tilewright::detail
