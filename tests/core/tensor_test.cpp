#include "tilewright/core/tensor.hpp"

#include <numeric>

#include "support/matrix.hpp"

namespace tilewright::test {
namespace {

std::vector<f32> counting(std::size_t size) {
  std::vector<f32> values(size);
  std::iota(values.begin(), values.end(), 0.0F);
  return values;
}

TEST(Layout, IsEvaluatedAtCompileTime) {
  constexpr Layout layout(mode(Int<4>{}, Int<8>{}), mode(Int<8>{}, Int<1>{}));
  static_assert(layout(2, 3) == 19);
  constexpr auto tiled = nest(mode(Int<2>{}, Int<1>{}), mode(Int<3>{}, Int<10>{}));
  static_assert(std::same_as<decltype(tiled.extent), Int<6>>);
  EXPECT_EQ(tiled(5), 21);
}

TEST(Layout, NestsToAnyDepth) {
  const auto axis = nest(nest(mode(2, 1), mode(2, 10)), mode(3, 100));
  std::vector<Index> offsets;
  for (Index i = 0; i < 6; ++i) offsets.push_back(axis(i));
  EXPECT_EQ(offsets, (std::vector<Index>{0, 1, 10, 11, 100, 101}));
  EXPECT_EQ(axis.extent, 12);
}

TEST(Tensor, SlicesAndTransposesCompose) {
  std::vector<f32> values = counting(35);
  const auto view = row_major(values.data(), 5, 7).slice({1, 3}, {2, 4}).transposed();
  EXPECT_EQ(view.rows(), 4);
  EXPECT_EQ(view.columns(), 3);
  EXPECT_EQ(view(3, 1), 19);
  EXPECT_EQ(column_major(values.data(), 5, 7)(2, 3), 17);
}

TEST(Tensor, TilesAreCutShortAtTheEdges) {
  std::vector<f32> values = counting(35);
  const auto matrix = row_major(values.data(), 5, 7);
  const auto corner = matrix.tile(2, 4, 2, 1);
  EXPECT_EQ(corner.rows(), 1);
  EXPECT_EQ(corner.columns(), 3);
  EXPECT_EQ(corner(0, 0), 32);

  const auto whole = matrix.tile<2, 3>(1, 1);
  static_assert(std::same_as<decltype(whole.extent<1>()), Int<3>>);
  EXPECT_EQ(whole(1, 2), 26);
}

TEST(Tensor, ATileOfATiledFormatIsContiguous) {
  std::vector<f32> values = counting(64);
  const auto blocked =
      tensor(values.data(), nest(mode(4, 4), mode(2, 32)), nest(mode(4, 1), mode(2, 16)));
  const auto last = blocked.tile(4, 4, 1, 1);
  for (Index i = 0; i < 16; ++i) EXPECT_EQ(last(i / 4, i % 4), static_cast<f32>(48 + i));
}

}  // namespace
}  // namespace tilewright::test
