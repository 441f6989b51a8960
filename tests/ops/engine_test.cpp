// What an engine needs beside the large operators: row copies, its own work, and rows by a list.

#include <numeric>

#include "support/draws.hpp"
#include "tilewright/device/graph.hpp"
#include "tilewright/ops/attention.hpp"
#include "tilewright/ops/rows.hpp"

namespace tilewright::test {
namespace {

std::vector<f32> counting(Index count) {
  std::vector<f32> values(static_cast<std::size_t>(count));
  std::iota(values.begin(), values.end(), 0.0F);
  return values;
}

TEST(Evaluate, BroadcastsAndWorksInPlaceOnRowsOfAnyLength) {
  for (const Index columns : {1, 37, 20001}) {
    std::vector<f32> x = counting(6 * columns);
    const std::vector<f32> by_batch{10, 20};
    const AnyOutput out = array(x.data(), {2, 3, columns});
    epilogue::Program program;
    program.call(add, program.load(out), program.load(array(by_batch.data(), {2, 1, 1})));
    ASSERT_OK(ops::evaluate(program, out));
    std::vector<f32> expected = counting(6 * columns);
    for (Index i = 0; f32 & value : expected) value += i++ < 3 * columns ? 10.0F : 20.0F;
    EXPECT_EQ(x, expected);
  }
}

TEST(Evaluate, RefusesAnAccumulatorAndAShiftedInput) {
  std::vector<f32> x = counting(9);
  epilogue::Program product;
  product.accumulator();
  epilogue::Program shifted;
  shifted.load(array(x.data() + 1, {8}));
  for (const epilogue::Program& program : {epilogue::Program(), product, shifted})
    EXPECT_EQ(ops::evaluate(program, array(x.data(), {8})).code(), StatusCode::invalid_value);
  EXPECT_EQ(x, counting(9));
}

TEST(RowCopies, FollowTheirIdsInEachReplayAndRefuseOneOutOfRange) {
  const std::vector<f32> table = counting(8);
  std::array<f16, 4> picked{};
  std::vector<f32> placed(6);
  std::array<Index, 2> from{0, 0};
  std::array<Index, 2> to{0, 1};
  Graph graph;
  ASSERT_OK(graph.record([&] {
    TILEWRIGHT_TRY(
        ops::gather_rows(array(table.data(), {4, 2}), from, array(picked.data(), {2, 2})));
    return ops::scatter_rows(array(picked.data(), {2, 2}), to, array(placed.data(), {3, 2}));
  }));
  from = {3, 1};
  to = {2, 3};
  EXPECT_TRUE(graph.replay().message().starts_with("ids[1] is 3"));
  EXPECT_EQ(placed, std::vector<f32>(6));
  to = {2, 0};
  ASSERT_OK(graph.replay());
  EXPECT_EQ(placed, (std::vector<f32>{2, 3, 0, 0, 6, 7}));
}

TEST(OwnRowWork, CoversEachItemOnceAndWaitsForWhatItReads) {
  constexpr Index count = 5000;
  std::vector<f32> first(count);
  std::vector<f32> second(count);
  const AnyOutput one = array(first.data(), {count});
  ThreadPool pool(3);
  Graph graph({&pool});
  ASSERT_OK(graph.record([&] {
    const auto fill = [&](Range own) {
      for (Index i = own.begin; i < own.end(); ++i) first[i] += static_cast<f32>(count - 1 - i);
    };
    const auto reverse = [&](Range own) {
      for (Index i = own.begin; i < own.end(); ++i) second[i] = first[count - 1 - i];
    };
    TILEWRIGHT_TRY(ops::for_each_range({GraphArrays().write(one), count, 1024}, fill, {&pool}));
    return ops::for_each_range(
        {GraphArrays().read(one).write(array(second.data(), {count})), count, 1024}, reverse,
        {&pool});
  }));
  ASSERT_OK(graph.replay());
  EXPECT_EQ(second, counting(count));
}

/// Two sequences in a pool whose blocks are one row. They have runs of every kind: consecutive,
/// taken in turn, and falling.
struct SharedRows {
  static constexpr Index keys = 150, heads = 4, size = 32;

  std::vector<Index> table;
  std::vector<f32> pool = std::vector<f32>(2 * keys * size);

  SharedRows() {
    for (Index sequence = 0; sequence < 2; ++sequence) {
      for (Index i = 0; i < 70; ++i) table.push_back(70 * sequence + i);
      for (Index i = 0; i < 60; ++i) table.push_back(140 + 2 * i + sequence);
      for (Index i = 0; i < 20; ++i) table.push_back(299 - 20 * sequence - i);
    }
    for (f32 phase = 0; f32 & value : pool) value = std::sin(phase += 0.7F + phase / 9973);
  }
};

TEST(PagedAttention, WithBlocksOfOneRowAndAMaskIsDenseAttentionOfThoseRows) {
  const SharedRows rows;
  constexpr Index keys = SharedRows::keys, heads = SharedRows::heads, size = SharedRows::size;
  std::vector<f32> gathered(rows.pool.size());
  ASSERT_OK(ops::gather_rows(array(rows.pool.data(), {2 * keys, size}), rows.table,
                             array(gathered.data(), {2 * keys, size})));
  for (const Index tokens : {1, 9}) {  // Few rows read the pages in place, and more pack them.
    std::vector<f32> mask = counting(2 * tokens * keys);
    for (f32& value : mask) value = std::fmod(value, 7.0F) == 0 ? -INFINITY : std::cos(value);
    const ops::ScoreOptions scores{.mask = array(mask.data(), {2, 1, tokens, keys})};
    std::vector<f32> dense(static_cast<std::size_t>(2 * tokens * heads * size));
    std::vector<f32> paged = dense;
    const auto by_head = [&](auto* data) {
      return array(data, {2, heads, tokens, size}, {tokens * heads * size, size, heads * size, 1});
    };
    const AnyArray own = array(gathered.data(), {2, 1, keys, size});
    ASSERT_OK(
        ops::attention(by_head(rows.pool.data()), own, own, by_head(dense.data()), {}, scores));

    const ScaledArray pool(array(rows.pool.data(), {2 * keys, 1, 1, size}));
    const std::array<Index, 2> lengths{keys, keys};
    const std::array<Index, 3> starts{0, tokens, 2 * tokens};
    const auto attend = [&](const ops::ScoreOptions& options) {
      return ops::paged_attention(array(rows.pool.data(), {2 * tokens, heads, size}), pool, pool,
                                  {row_major(rows.table.data(), 2, keys), lengths, starts},
                                  array(paged.data(), {2 * tokens, heads, size}), {}, options);
    };
    ASSERT_OK(attend(scores));
    for (std::size_t i = 0; i < dense.size(); ++i) ASSERT_NEAR(paged[i], dense[i], 1e-5) << i;
    EXPECT_TRUE(attend({.mask = array(mask.data(), {tokens, keys - 1})})
                    .message()
                    .ends_with("150 keys of sequence 0"));
  }
}

}  // namespace
}  // namespace tilewright::test
