// The transformer operators on every target, with operands that end at guard pages. The Python
// tests cover their options.

#include "support/attention.hpp"
#include "support/feed_forward.hpp"
#include "support/targets.hpp"
#include "tilewright/ops/attention.hpp"
#include "tilewright/ops/feed_forward.hpp"
#include "tilewright/ops/norm.hpp"

namespace tilewright::test {
namespace {

class Transformer : public ::testing::TestWithParam<Isa> {
 protected:
  static Context context() { return {.isa = GetParam()}; }

  static AttentionOptions causal(Index workers) {
    return {.causal = true,
            .align = attention::Align::bottom_right,
            .context = context(),
            .choice = {.workers = workers}};
  }

  /// Of what a product takes as its A.
  static double narrowing(DType dtype) {
    DType operand = DType::f32;
    AllTargets::dispatch(GetParam(), [&]<class Target>(Target) {
      operand = block::Machine::of<Target, bf16, bf16>({}, 1).operand;
    });
    return dtype == DType::bf16 && operand == dtype ? 0x1p-8 : 0;
  }
};

INSTANTIATE_TEST_SUITE_P(Ops, Transformer, ::testing::ValuesIn(float_isas()), [](const auto& test) {
  return std::string(name_of(test.param)) + "_auto";
});

/// [tokens, 1, size]
AnyOutput one_head(const TestMatrix& matrix) {
  return matrix.array().with_layout(matrix.array().layout().with_axis(1));
}

TEST_P(Transformer, AttentionInEveryTypeAndForm) {
  for (const DType dtype : all_dtypes) {
    for (const auto& [queries, form] :
         {std::pair(1, Form::rows), {7, Form::unaligned}, {3, Form::columns}, {37, Form::rows}}) {
      const Head head(dtype, queries, 71, 35, 49, form);
      const TestMatrix out(queries, 49, DType::f32, form);
      ASSERT_OK(ops::attention(head.query.array(), head.key.array(), head.value.array(),
                               out.array(), causal(1)));
      EXPECT_TRUE(head.gives(out, causal_from(71 - queries), narrowing(dtype)))
          << name_of(dtype) << ", " << queries << " queries";
    }
  }
}

TEST_P(Transformer, TransposedKeysAreNotReadPastTheirEnd) {
  for (const Index keys : {5, 41}) {
    Head head(DType::f32, 3, keys, 32, 32);
    head.key = TestMatrix(keys, 32, DType::f32, Form::columns).randomize(2);
    const TestMatrix out(3, 32);
    ASSERT_OK(ops::attention(head.query.array(), head.key.array(), head.value.array(), out.array(),
                             causal(1)));
    EXPECT_TRUE(head.gives(out, causal_from(keys - 3), 0)) << keys << " keys";
  }
}

TEST_P(Transformer, AMaskHidesNanUnderSoftcapWithTheKeysSplit) {
  const auto seen = [](Index key) { return key % 4 != 2 && (key < 16 || key >= 48); };
  const GuardedMemory mask(67);
  for (Index key = 0; key < 67; ++key) mask.data<u8>()[key] = seen(key) ? 1 : 0;
  for (const Index queries : {3, 20}) {
    Head head(DType::bf16, queries, 67, 32, 32);
    for (TestMatrix* side : {&head.key, &head.value})
      side->fill(
          [&](Index key, Index i) { return seen(key) ? static_cast<f32>((*side)(key, i)) : nan; });
    const TestMatrix out(queries, 32);
    ASSERT_OK(ops::attention(head.query.array(), head.key.array(), head.value.array(), out.array(),
                             {.context = context(), .choice = {.tile = {{20, 16}}, .workers = 5}},
                             {.softcap = 2.0F, .mask = array(mask.data<u8>(), {67})}));
    const auto rule = [&](double score, Index /*query*/, Index key) {
      return seen(key) ? 2 * std::tanh(score / 2) : -HUGE_VAL;
    };
    EXPECT_TRUE(head.gives(out, rule, narrowing(DType::bf16)));
  }
}

TEST_P(Transformer, EveryCacheWithNanPastTheEnd) {
  constexpr Index keys = 41;
  constexpr Index size = 40;
  const std::array<Index, 6> table{5, 0, 3, 1, 4, 2};
  for (const DType dtype : {DType::f32, DType::bf16, DType::i8, DType::f8_e4m3}) {
    for (const auto& [block_size, queries] :
         {std::pair<Index, Index>(16, 3), {16, 14}, {7, 2}, {7, 15}}) {
      const Head head(dtype == DType::bf16 ? dtype : DType::f32, queries, keys, size, size);
      const auto cache = ops::PagedKVCache::allocate({6, block_size, 1, size, dtype});
      std::vector<Index> slots;
      for (Index key = 0; key <= keys; ++key)
        slots.push_back(detail::nth(table, key / block_size) * block_size + key % block_size);
      const TestMatrix nans(1, size);
      ASSERT_OK(
          cache->write(one_head(nans), one_head(nans), std::span(slots).last(1), {}, context()));
      slots.pop_back();
      ASSERT_OK(cache->write(one_head(head.key), one_head(head.value), slots, {}, context()));
      const double before = head.value(keys - 1, size - 1);
      ASSERT_OK(cache->read(slots, one_head(head.key), one_head(head.value)));
      EXPECT_NEAR(head.value(keys - 1, size - 1), before, 1.0 / 16);

      const TestMatrix out(queries, size);
      const std::array<Index, 2> starts{0, queries};
      const std::array lengths{keys};
      ASSERT_OK(ops::paged_attention(one_head(head.query), *cache,
                                     {row_major(table.data(), 1, 6), lengths, starts},
                                     one_head(out), causal(2)));
      EXPECT_TRUE(head.gives(out, causal_from(keys - queries), narrowing(dtype)))
          << name_of(dtype) << ", blocks of " << block_size << ", " << queries << " queries";
    }
  }
}

TEST_P(Transformer, FfnOnPlainAndPackedWeights) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Network network(dtype, 35, 99);
    const auto packed = [](const TestMatrix& layer) { return *ops::pack(layer.array()); };
    const std::array layers{packed(network.up), packed(network.down), packed(network.gate)};
    for (const auto& [tokens, given] :
         {std::pair(1, ops::FfnLayers{layers[0], layers[1], layers[2]}),
          {19, {layers[0], layers[1], layers[2]}},
          {9, {network.up.array(), network.down.array(), network.gate.array()}}}) {
      const TestMatrix x = TestMatrix(tokens, 35, dtype).randomize(9);
      const TestMatrix out(tokens, 35);
      ASSERT_OK(ops::ffn(
          x.array(), given, out.array(),
          {.activation = ops::Activation::relu, .context = context(), .choice = {.workers = 3}}));
      EXPECT_TRUE(network.gives(out, x, narrowing(dtype))) << name_of(dtype) << ", " << tokens;
    }
  }
}

TEST_P(Transformer, NormAndRope) {
  for (const DType dtype : all_dtypes) {
    const TestMatrix x =
        TestMatrix(2, 38, dtype).fill([](Index, Index i) { return i % 2 == 0 ? 7.0F : 1.0F; });
    const TestMatrix out(2, 38, dtype);
    const auto alternating = [&](double even, double odd) {
      return matches(out, [=](Index, Index i) { return Expected{i % 2 == 0 ? even : odd, 1e-6}; });
    };
    ASSERT_OK(ops::rms_norm(x.array(), {}, 0, out.array(), {}, context()));
    EXPECT_TRUE(alternating(1.4, 0.2));
    ASSERT_OK(ops::layer_norm(x.array(), {}, {}, 7, out.array(), {}, context()));
    EXPECT_TRUE(alternating(0.75, -0.75));

    const TestMatrix quarter_turn =
        TestMatrix(1, 38).fill([](Index, Index i) { return i < 19 ? 0.0F : 1.0F; });
    const std::array<Index, 1> positions{0};
    ASSERT_OK(
        ops::rope(x.array(), {positions, quarter_turn.array(), true}, out.array(), context()));
    EXPECT_TRUE(alternating(-1, 7));
  }
}

}  // namespace
}  // namespace tilewright::test
