#pragma once

#include "tilewright/aicore/block/ring.hpp"

namespace tilewright::aicore::detail {

/// The part of UB for values that outlast a stage. Both vector cores use the same addresses.
class UbHomes {
 public:
  UbHomes() = default;
  explicit UbHomes(Range bytes)
      : small_(bytes.part(0, small_room)), large_(bytes.part(small_room, bytes.size), false) {}

  /// The room for large values.
  Ring& large() { return large_; }

  /// Returns an address, or nothing if there is no room. Small values have room of their own, so
  /// that they leave no gaps between the large.
  std::optional<Index> take(Index bytes) {
    const std::optional<Index> address =
        bytes <= small_room / 8 ? small_.take(bytes) : std::nullopt;
    return address ? address : large_.take(bytes);
  }

  /// As `take`, for sums that the cube writes. Their slots stay reserved when they are freed, and
  /// two of a size take turns, so that the next product can arrive while the last is in use.
  std::optional<Index> take_for_product(Index bytes) {
    const auto is_alike = [&](Range slot) { return slot.size >= bytes && slot.size < 2 * bytes; };
    if (std::ranges::count_if(free_slots_, is_alike) < 2) {
      if (const std::optional<Index> address = new_slot(bytes)) return address;
    }
    auto slot = std::ranges::find_if(free_slots_, is_alike);
    if (slot == free_slots_.end())
      slot = std::ranges::find_if(free_slots_, [&](Range own) { return own.size >= bytes; });
    if (slot == free_slots_.end()) {
      give_up_slots();
      return new_slot(bytes);
    }
    const Index address = used_slots_.emplace_back(*slot).begin;
    free_slots_.erase(slot);
    return address;
  }

  void release(Index address) {
    const auto slot = std::ranges::find(used_slots_, address, &Range::begin);
    if (slot == used_slots_.end())
      return (small_.holds(address) ? small_ : large_).release(address);
    free_slots_.push_back(*slot);
    used_slots_.erase(slot);
  }

  /// Makes the free slots' room available for anything.
  void give_up_slots() {
    for (const Range slot : std::exchange(free_slots_, {})) large_.release(slot.begin);
  }

 private:
  static constexpr Index small_room = 3 << 10;

  std::optional<Index> new_slot(Index bytes) {
    const std::optional<Index> address = large_.take(bytes);
    if (address) used_slots_.push_back({*address, bytes});
    return address;
  }

  Ring small_;
  Ring large_;
  std::vector<Range> used_slots_;
  std::vector<Range> free_slots_;  // In the order in which they were freed.
};

}  // namespace tilewright::aicore::detail
