#include "tilewright/core/overlap.hpp"

#include <set>

#include "support/matrix.hpp"

namespace tilewright::test {
namespace {

std::multiset<const f32*> addresses(const Array<f32>& array) {
  std::multiset<const f32*> all;
  for (Index row = 0; row < array.rows(); ++row) {
    for (Index column = 0; column < array.columns(); ++column) {
      all.insert(array.data() + array.layout().matrix()(row, column));
    }
  }
  return all;
}

TEST(Overlap, IsNeverMissed) {
  std::array<f32, 256> memory{};
  std::minstd_rand generator(1);
  const auto draw = [&](Index low, Index high) {
    return std::uniform_int_distribution(low, high)(generator);
  };
  const auto view = [&] {
    return array(&memory[128] + draw(-9, 9), {draw(1, 4), draw(1, 4)}, {draw(-9, 9), draw(-9, 9)});
  };

  for (int trial = 0; trial < 20000; ++trial) {
    const Array<f32> first = view();
    const Array<f32> second = view();
    const auto own = addresses(first);
    const auto other = addresses(second);
    for (const f32* address : own) {
      ASSERT_TRUE(own.count(address) == 1 || detail::may_overlap_itself(first.layout()));
      ASSERT_TRUE(!other.contains(address) || detail::may_overlap(first, second));
    }
  }
}

TEST(Overlap, SlicesOfOneBufferAreApart) {
  std::array<f32, 64> memory{};
  const auto whole = row_major(memory.data(), 8, 8);
  EXPECT_FALSE(detail::may_overlap(whole.slice_columns({0, 4}), whole.slice_columns({4, 4})));
  EXPECT_FALSE(detail::may_overlap(whole.slice_rows({0, 4}), whole.slice_rows({4, 4})));
  EXPECT_FALSE(detail::may_overlap_itself(whole.transposed().layout()));
}

}  // namespace
}  // namespace tilewright::test
