#include "tilewright/block/panel_ring.hpp"

#include <gtest/gtest.h>

namespace tilewright::block::detail {
namespace {

/// Panels of one byte for each portion, which hold their key's number.
template <std::size_t Slots>
struct Rig {
  std::vector<std::byte> memory = std::vector<std::byte>(Slots * whole_portion);
  std::array<PanelSlot, Slots> slots;
  PanelRing ring{slots, memory.data(), whole_portion};
  std::atomic<Index> packed{0};

  /// Goes through panels 0 to `count`, as a main loop does. False if one was not as packed.
  bool sweep(Index count) {
    const auto packer = [&](Index number) {
      return [this, number](std::byte* panel, Range portion) {
        std::fill_n(panel + portion.begin, portion.size, static_cast<std::byte>(number));
        packed += portion.size;
      };
    };
    PanelHolder holder(ring, true);
    bool right = true;
    for (Index number = 0; number < count; ++number) {
      const std::byte* panel = holder.take({number, 0, {}}, packer(number), {});
      if (number + 1 < count)
        holder.prepare({number + 1, 0, {}}, whole_portion / 3, packer(number + 1));
      right &=
          std::count(panel, panel + whole_portion, static_cast<std::byte>(number)) == whole_portion;
    }
    return right;
  }
};

TEST(PanelRing, AWorkerThatLagsFindsItsPanelsPacked) {
  Rig<4> rig;
  EXPECT_TRUE(rig.sweep(4) && rig.sweep(4));
  EXPECT_EQ(rig.packed, 4 * whole_portion);
}

TEST(PanelRing, TwoSlotsToAWorkerAreEnoughAtAnyPace) {
  Rig<2 * 5> rig;
  std::vector<std::jthread> workers(5);
  for (std::jthread& worker : workers) worker = std::jthread([&] { EXPECT_TRUE(rig.sweep(250)); });
}

}  // namespace
}  // namespace tilewright::block::detail
