#pragma once

#include "tilewright/aicore/arch/core.hpp"

namespace tilewright::aicore::detail {

/// Hands out the bytes of one part of a scratchpad in a circle. The bytes that were freed longest
/// ago are reused first, so a pipe can fill one tile while another pipe still reads the last.
class Ring {
 public:
  Ring() = default;

  /// If only one pipe uses the bytes, nothing is gained by a circle. Without `rotates`, the lowest
  /// free bytes are taken, which leaves fewer gaps.
  explicit Ring(Range bytes, bool rotates = true)
      : all_(bytes), next_(bytes.begin), rotates_(rotates) {}

  Index size() const { return all_.size; }
  bool holds(Index address) const { return address >= all_.begin && address < all_.end(); }

  /// Returns an address, or nothing if there is no room.
  std::optional<Index> take(Index bytes) {
    bytes = round_up(bytes, line_bytes);
    for (const Index from : {next_, all_.begin}) {
      Index address = from;
      auto next = std::ranges::upper_bound(taken_, address, {}, &Range::end);
      for (; next != taken_.end() && next->begin < address + bytes; ++next) address = next->end();
      if (address + bytes > all_.end()) continue;
      taken_.insert(next, {address, bytes});
      if (rotates_) next_ = address + bytes;
      return address;
    }
    return std::nullopt;
  }

  /// Has the next `take` look for room from `address` on.
  void rewind(Index address) { next_ = address; }

  void release(Index address) { taken_.erase(std::ranges::find(taken_, address, &Range::begin)); }

 private:
  Range all_;
  Index next_ = 0;
  bool rotates_ = true;
  std::vector<Range> taken_;  // In order of address.
};

/// Allocates all of a core's scratchpad, for leases.
inline Tile whole_scratchpad(Core& core, Memory memory) {
  constexpr Index kibibyte = 1024;
  return core.allocate(memory, DType::u8, Format::row, core.chip().capacity(memory) / kibibyte,
                       kibibyte);
}

[[noreturn]] inline void refuse_overflow(const Core& core, Memory memory, std::string_view what,
                                         Index bytes) {
  throw tilewright::detail::Refusal(invalid_value(
      "the tiles overflow ", name_of(memory), " of ", core.name(), ": ", what, " ", bytes,
      " bytes, and ", core.chip().name, " has ", core.chip().capacity(memory)));
}

}  // namespace tilewright::aicore::detail
