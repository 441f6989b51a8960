// The C interface adds no arithmetic, so each call must give the bits of its C++ operator. Every
// option has a value of its own, so that one that is dropped or mixed up changes them.

#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <memory>
#include <thread>

#include "tilewright/ops/attention.hpp"
#include "tilewright/ops/feed_forward.hpp"
#include "tilewright/ops/formats.hpp"
#include "tilewright/ops/norm.hpp"
#include "tilewright/ops/route.hpp"
#include "tilewright/tilewright.h"

namespace {

using tw::Index;
using tw::ops::Activation;

thread_local bool refuse_allocations = false;

/// One array, with a view for each language.
struct Data {
  std::vector<float> values;
  tw_array c{};
  tw::AnyOutput cpp;

  explicit Data(std::initializer_list<Index> shape) {
    static float phase = 0;
    Index count = 1;
    for (const Index size : shape) count *= c.shape[c.rank++] = size;
    for (Index i = 0; i < count; ++i) values.push_back(std::sin(phase += 1));
    c.data = values.data();
    cpp = tw::array(values.data(), shape);
  }
  Data(const Data&) = delete;
};

using Handle = std::unique_ptr<tw_weights, decltype(&tw_weights_free)>;

/// Weights in q4_0, for each language.
struct Layer {
  Data plain;
  tw::ops::Weights cpp = *tw::ops::quantize(plain.cpp, "q4_0");
  Handle c{nullptr, tw_weights_free};

  Layer(Index n, Index k) : plain({n, k}) {
    tw_weights* made = nullptr;
    EXPECT_EQ(tw_quantize(&plain.c, "q4_0", 0, &made), TW_OK);
    c.reset(made);
  }
};

/// They begin with different values.
struct Results {
  Data got;
  Data wanted;

  explicit Results(std::initializer_list<Index> shape) : got(shape), wanted(shape) {}

  void expect_same(tw_status from_c, const tw::Status& from_cpp) const {
    EXPECT_EQ(from_c, TW_OK) << tw_last_error();
    EXPECT_TRUE(from_cpp.ok()) << from_cpp.message();
    EXPECT_EQ(got.values, wanted.values);
  }
};

void expect_refusal(tw_status status, tw_status code, std::string_view start) {
  EXPECT_EQ(status, code) << start;
  EXPECT_EQ(std::string_view(tw_last_error()).substr(0, start.size()), start);
}

TEST(C, MatmulTakesStridesAndTerms) {
  Data a({5, 5});
  const Data b({5, 7});
  const Data c({5, 7});
  const Data bias({7});
  const Results out({5, 7});
  out.expect_same(tw_matmul(&a.c, &b.c, &out.got.c, nullptr),
                  tw::ops::matmul(a.cpp, b.cpp, out.wanted.cpp));

  const Index transposed[]{1, 5};
  a.c.strides = transposed;
  const float alpha = 2;
  const float beta = 3;
  const tw_matmul_options options{&alpha, &beta, &c.c, &bias.c, "gelu"};
  out.expect_same(tw_matmul(&a.c, &b.c, &out.got.c, &options),
                  tw::ops::matmul(a.cpp.transposed(), b.cpp, out.wanted.cpp,
                                  {c.cpp, alpha, beta, bias.cpp, Activation::gelu}));
}

TEST(C, LinearAndNorms) {
  const Data x({3, 64});
  const Layer w(64, 64);
  const Data bias({64});
  const Data gain({64});
  const Data shift({64});
  const Data residual({3, 64});
  const Results out({3, 64});
  const tw_norm norm{TW_LAYER_NORM, 0.25F, &gain.c, &shift.c};
  const tw::Norm same_norm{tw::NormKind::layer, gain.cpp, shift.cpp, 0.25F};
  const tw_linear_options options{&bias.c, "tanh", &residual.c, &norm, "int4"};
  out.expect_same(tw_linear(&x.c, w.c.get(), &out.got.c, &options),
                  tw::ops::linear(x.cpp, w.cpp, out.wanted.cpp,
                                  {.bias = bias.cpp,
                                   .activation = Activation::tanh,
                                   .residual = residual.cpp,
                                   .activations = tw::ActivationFormat::int4,
                                   .norm = same_norm}));
  const tw_norm rms{TW_RMS_NORM, 0.5F, &gain.c, nullptr};
  out.expect_same(tw_normalize(&x.c, &rms, &out.got.c),
                  tw::ops::rms_norm(x.cpp, gain.cpp, 0.5F, out.wanted.cpp));
}

TEST(C, FfnAndMoe) {
  const Data x({2, 64});
  const Layer gate(32, 64);
  const Layer up(32, 64);
  const Layer down(64, 32);
  const Data gate_bias({32});
  const Data up_bias({32});
  const Data down_bias({64});
  const Results out({2, 64});
  const tw_norm norm{TW_RMS_NORM, 1e-6F, nullptr, nullptr};
  const tw_ffn_options options{"gelu", &gate_bias.c, &up_bias.c, &down_bias.c, &x.c, &norm, "int4"};
  out.expect_same(tw_ffn(&x.c, gate.c.get(), up.c.get(), down.c.get(), &out.got.c, &options),
                  tw::ops::ffn(x.cpp, {up.cpp, down.cpp, gate.cpp}, out.wanted.cpp,
                               {Activation::gelu, nullptr, gate_bias.cpp, up_bias.cpp,
                                down_bias.cpp, x.cpp, tw::Norm{}, tw::ActivationFormat::int4}));
  out.expect_same(tw_ffn(&x.c, nullptr, up.c.get(), down.c.get(), &out.got.c, nullptr),
                  tw::ops::ffn(x.cpp, {up.cpp, down.cpp}, out.wanted.cpp));

  const tw_expert experts[]{{gate.c.get(), up.c.get(), down.c.get()},
                            {up.c.get(), gate.c.get(), down.c.get()}};
  const std::vector<tw::ops::LinearWeights> gates{gate.cpp, up.cpp};
  const std::vector<tw::ops::LinearWeights> ups{up.cpp, gate.cpp};
  const std::vector<tw::ops::LinearWeights> downs{down.cpp, down.cpp};
  const Index ids[]{0, 1, -1, 1, 1, 0};
  const Data shares({2, 3});
  out.expect_same(tw_moe(&x.c, experts, 2, ids, &shares.c, &out.got.c, nullptr),
                  tw::ops::moe(x.cpp, {gates, downs, ups}, tw::row_major(ids, 2, 3), shares.cpp,
                               out.wanted.cpp));
  expect_refusal(tw_moe(&x.c, experts, -1, ids, &shares.c, &out.got.c, nullptr), TW_INVALID_VALUE,
                 "experts has a size of -1");
  EXPECT_EQ(tw_moe(&x.c, nullptr, 0, ids, &shares.c, &out.got.c, nullptr), TW_INVALID_VALUE);
}

TEST(C, Rope) {
  const double frequencies[]{1, 0.1};
  const Results table({9, 4});
  table.expect_same(tw_rope_table(frequencies, 2, &table.got.c),
                    tw::ops::rope_table(frequencies, table.wanted.cpp));
  const Data x({2, 3, 8});
  const Index positions[]{8, 3};
  const Results out({2, 3, 8});
  const tw_rope_options options{1, 2};
  out.expect_same(tw_rope(&x.c, positions, 2, &table.got.c, &out.got.c, &options),
                  tw::ops::rope(x.cpp, {positions, table.wanted.cpp, true, 2}, out.wanted.cpp));
}

TEST(C, Attention) {
  const Data query({2, 3, 8});
  const Data key({1, 9, 8});
  const Data value({1, 9, 8});
  const Data mask({3, 9});
  const Data slopes({2});
  const Data sinks({2});
  const Results out({2, 3, 8});
  const float scale = 0.7F;
  const Index window[]{4, 1};
  for (const bool causal : {false, true}) {
    using tw::attention::Align;
    const tw_attention_options options{
        causal,    causal ? TW_ALIGN_BOTTOM_RIGHT : TW_ALIGN_TOP_LEFT,
        &scale,    window,
        2,         &mask.c,
        &slopes.c, &sinks.c};
    out.expect_same(
        tw_attention(&query.c, &key.c, &value.c, &out.got.c, &options),
        tw::ops::attention(
            query.cpp, key.cpp, value.cpp, out.wanted.cpp,
            {scale, causal, causal ? Align::bottom_right : Align::top_left, {4, 1}, sinks.cpp},
            {2, slopes.cpp, mask.cpp}));
  }
}

TEST(C, PagedAttention) {
  tw_kv_cache* cache = nullptr;
  ASSERT_EQ(tw_kv_cache_create(3, 4, 1, 8, TW_F16, &cache), TW_OK);
  const auto same_cache = tw::ops::PagedKVCache::allocate({3, 4, 1, 8, tw::DType::f16});
  const Data key({7, 1, 8});
  const Data value({7, 1, 8});
  const Index slots[]{8, 9, 10, 11, 0, 4, 5};
  EXPECT_EQ(tw_kv_cache_write(cache, &key.c, &value.c, slots, 7), TW_OK);
  EXPECT_TRUE(same_cache->write(key.cpp, value.cpp, slots).ok());

  const Index table[]{2, 0, 1, -1};
  const Index lengths[]{5, 2};
  const Index starts[]{0, 2, 3};
  tw_sequences sequences{2, 2, table, lengths, starts};
  const Data query({3, 2, 8});
  const Results out({3, 2, 8});
  tw_attention_options options{};

  out.expect_same(tw_paged_attention(&query.c, cache, &sequences, &out.got.c, &options),
                  tw::ops::paged_attention(query.cpp, *same_cache,
                                           {tw::row_major(table, 2, 2), lengths, starts},
                                           out.wanted.cpp, {.causal = true}));
  options.align = 3;
  expect_refusal(tw_paged_attention(&query.c, cache, &sequences, &out.got.c, &options),
                 TW_INVALID_VALUE, "align is 3");
  sequences.block_table = nullptr;
  expect_refusal(tw_paged_attention(&query.c, cache, &sequences, &out.got.c, nullptr),
                 TW_INVALID_VALUE, "block_table is null");
  tw_kv_cache_free(cache);
}

TEST(C, AGraphKeepsItsWeightsAndReadsItsIndicesAnew) {
  Layer w(64, 64);
  const Results rows({2, 64});
  const Results out({2, 64});
  Index ids[]{3, 5};
  tw_graph* graph = nullptr;
  ASSERT_EQ(tw_graph_create(&graph), TW_OK);
  expect_refusal(tw_graph_end(graph), TW_INVALID_VALUE, "the graph is not recording");
  EXPECT_EQ(tw_graph_begin(graph), TW_OK);
  auto* const found = const_cast<float*>(rows.got.values.data());
  EXPECT_EQ(tw_weights_rows(w.c.get(), ids, 2, found), TW_OK);
  EXPECT_EQ(tw_linear(&rows.got.c, w.c.get(), &out.got.c, nullptr), TW_OK);
  EXPECT_EQ(tw_graph_end(graph), TW_OK);
  w.c.reset();

  ids[1] = 64;
  expect_refusal(tw_graph_replay(graph), TW_INVALID_VALUE, "ids[1] is 64");
  ids[1] = 63;
  auto* const wanted = const_cast<float*>(rows.wanted.values.data());
  ASSERT_TRUE(w.cpp.rows(ids, tw::row_major(wanted, 2, 64)).ok());
  out.expect_same(tw_graph_replay(graph), tw::ops::linear(rows.wanted.cpp, w.cpp, out.wanted.cpp));
  tw_graph_free(graph);
  expect_refusal(tw_graph_replay(nullptr), TW_INVALID_VALUE, "graph is null");
}

TEST(C, Route) {
  const Data logits({3, 8});
  const Data bias({8});
  Results weights({3, 2});
  std::array<Index, 6> got{};
  std::array<Index, 6> wanted{};
  const tw_route_options options{1, 1, 2.5F, &bias.c, 4, 1};
  weights.expect_same(tw_route(&logits.c, 2, got.data(), weights.got.values.data(), &options),
                      tw::ops::route(logits.cpp, tw::row_major(wanted.data(), 3, 2),
                                     tw::row_major(weights.wanted.values.data(), 3, 2),
                                     {tw::ops::Scoring::sigmoid, false, 2.5F, bias.cpp, 4, 1}));
  EXPECT_EQ(got, wanted);
}

TEST(C, Sample) {
  const float logits[]{1, 4, 3, 2};
  const auto token = [&](double uniform, const tw_sample_options& options) {
    Index chosen = -1;
    EXPECT_EQ(tw_sample(logits, 4, uniform, &chosen, &options), TW_OK) << tw_last_error();
    return chosen;
  };
  const Index seen[]{1, 1};
  EXPECT_EQ(token(0.5, {}), 1);
  EXPECT_EQ(token(0.5, {seen, 2, 2, 0, 0, 0, 0, 0, 0}), 2);
  EXPECT_EQ(token(0.5, {seen, 2, 0, 0.75F, 0, 0, 0, 0, 0}), 1);
  EXPECT_EQ(token(0.5, {seen, 2, 0, 0, 0.75F, 0, 0, 0, 0}), 2);
  EXPECT_EQ(token(0.999, {nullptr, 0, 0, 0, 0, 1, 1, 0, 0}), 1);
  EXPECT_EQ(token(0.999, {nullptr, 0, 0, 0, 0, 1, 0, 0.5, 0}), 1);
  EXPECT_EQ(token(0.999, {nullptr, 0, 0, 0, 0, 1, 0, 0, 0.5}), 1);
  EXPECT_NE(token(0.999, {nullptr, 0, 0, 0, 0, 1, 0, 0, 0}), 1);
  expect_refusal(tw_sample(logits, 4, 0, nullptr, nullptr), TW_INVALID_VALUE, "token is null");
}

TEST(C, WeightsReadBack) {
  std::array<std::uint8_t, 34> block{0x00, 0x40, 3};  // In Q8_0: a scale of 2, and then the codes.
  tw_weights* weights = nullptr;
  ASSERT_EQ(tw_pack_gguf(block.data(), block.size(), "Q8_0", 1, 32, &weights), TW_OK);
  const Handle owner(weights, tw_weights_free);
  Index n = 0;
  Index k = 0;
  EXPECT_EQ(tw_weights_shape(weights, &n, &k), TW_OK);
  EXPECT_EQ(std::pair(n, k), (std::pair<Index, Index>(1, 32)));
  std::array<float, 32> row{};
  const Index ids[]{0, 1};
  EXPECT_EQ(tw_weights_rows(weights, ids, 1, row.data()), TW_OK);
  EXPECT_EQ(row, (std::array<float, 32>{6}));
  EXPECT_EQ(tw_weights_rows(weights, ids + 1, 1, row.data()), TW_INVALID_VALUE);

  EXPECT_EQ(tw_pack_gguf(block.data(), 33, "Q8_0", 1, 32, &weights), TW_INVALID_VALUE);
  EXPECT_EQ(weights, nullptr);
}

TEST(C, NamesWhatIsWrongAndWritesNothing) {
  const Data x({2, 2});
  const Data out({2, 2});
  const std::vector<float> before = out.values;
  const auto times_x = [&](const tw_array& a) { return tw_matmul(&a, &x.c, &out.c, nullptr); };
  expect_refusal(tw_matmul(&x.c, nullptr, &out.c, nullptr), TW_INVALID_VALUE, "b is null");
  expect_refusal(times_x({x.c.data, TW_F32, 9, {}, nullptr}), TW_INVALID_VALUE, "a has rank 9");
  expect_refusal(times_x({x.c.data, TW_F32, -1, {}, nullptr}), TW_INVALID_VALUE, "a has rank -1");
  expect_refusal(times_x({x.c.data, 8, 2, {2, 2}, nullptr}), TW_INVALID_TYPE, "a has dtype 8");
  expect_refusal(times_x({x.c.data, TW_I32, 2, {2, 2}, nullptr}), TW_INVALID_TYPE, "a is i32");
  expect_refusal(times_x({x.c.data, TW_F32, 2, {-2, 2}, nullptr}), TW_INVALID_VALUE,
                 "a has shape [-2, 2]");
  expect_refusal(times_x({nullptr, TW_F32, 2, {2, 2}, nullptr}), TW_INVALID_VALUE, "a is null");
  expect_refusal(times_x(out.c), TW_INVALID_VALUE, "out overlaps a");
  const tw_matmul_options options{nullptr, nullptr, nullptr, nullptr, "mish"};
  expect_refusal(tw_matmul(&x.c, &x.c, &out.c, &options), TW_INVALID_VALUE, "activation is 'mish'");
  expect_refusal(tw_linear(&x.c, nullptr, &out.c, nullptr), TW_INVALID_VALUE, "w is null");
  expect_refusal(tw_normalize(&x.c, nullptr, &out.c), TW_INVALID_VALUE, "norm is null");
  const tw_norm norm{2, 0, nullptr, nullptr};
  expect_refusal(tw_normalize(&x.c, &norm, &out.c), TW_INVALID_VALUE, "the norm's kind is 2");
  expect_refusal(tw_pack(&x.c, nullptr), TW_INVALID_VALUE, "weights is null");
  EXPECT_EQ(out.values, before);
}

TEST(C, EachThreadHasItsOwnMessage) {
  expect_refusal(tw_set_num_threads(0), TW_INVALID_VALUE, "the thread count is 0");
  std::thread([] {
    EXPECT_STREQ(tw_last_error(), "");
    expect_refusal(tw_get_num_threads(nullptr), TW_INVALID_VALUE, "threads is null");
  }).join();
  EXPECT_TRUE(std::string_view(tw_last_error()).starts_with("the thread count is 0"));
}

TEST(C, AFailedAllocationIsAStatus) {
  const Data weight({4, 4});
  tw_weights* weights = nullptr;
  refuse_allocations = true;
  const tw_status status = tw_pack(&weight.c, &weights);
  refuse_allocations = false;
  expect_refusal(status, TW_OUT_OF_MEMORY, "an allocation failed");
  EXPECT_EQ(weights, nullptr);
  EXPECT_EQ(tw_pack(&weight.c, &weights), TW_OK);
  tw_weights_free(weights);
}

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  void* memory = refuse_allocations ? nullptr : std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  std::free(memory);
}
