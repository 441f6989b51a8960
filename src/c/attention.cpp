#include "tilewright/ops/attention.hpp"

#include "call.hpp"

using tw::detail::Arguments;
using tw::detail::call_from_c;
using tw::detail::create;
using tw::detail::or_defaults;

struct tw_kv_cache {
  tw::ops::PagedKVCache value;
};

namespace {

struct Options {
  tw::AttentionOptions attention;
  tw::ops::ScoreOptions scores;

  Options(Arguments& given, const tw_attention_options& asked, bool usually_causal) {
    if (asked.causal < TW_CAUSAL_DEFAULT || asked.causal > TW_CAUSAL_OFF)
      given.refuse(
          tw::invalid_value("causal is ", asked.causal, "; it must be one of TW_CAUSAL_*"));
    attention.causal =
        asked.causal == TW_CAUSAL_DEFAULT ? usually_causal : asked.causal == TW_CAUSAL_ON;
    if (asked.align == TW_ALIGN_TOP_LEFT) {
      attention.align = tw::attention::Align::top_left;
    } else if (asked.align == TW_ALIGN_BOTTOM_RIGHT) {
      attention.align = tw::attention::Align::bottom_right;
    } else if (asked.align != TW_ALIGN_DEFAULT) {
      given.refuse(tw::invalid_value("align is ", asked.align, "; it must be one of TW_ALIGN_*"));
    }
    if (asked.scale != nullptr) attention.scale = *asked.scale;
    if (asked.window != nullptr) attention.window = {asked.window[0], asked.window[1]};
    attention.sinks = given.optional("sinks", asked.sinks);
    if (asked.softcap != 0) scores.softcap = asked.softcap;
    scores.mask = given.optional("mask", asked.mask);
    scores.alibi_slopes = given.optional("alibi_slopes", asked.alibi_slopes);
  }
};

}  // namespace

tw_status tw_attention(const tw_array* query, const tw_array* key, const tw_array* value,
                       const tw_array* out, const tw_attention_options* options) {
  return call_from_c([&](Arguments& given) {
    const tw::AnyArray queries = given.array("query", query);
    const tw::AnyArray keys = given.array("key", key);
    const tw::AnyArray values = given.array("value", value);
    const tw::AnyOutput result = given.output("out", out);
    const Options how(given, or_defaults(options), false);
    TILEWRIGHT_TRY(given.status());
    return tw::ops::attention(queries, keys, values, result, how.attention, how.scores);
  });
}

tw_status tw_kv_cache_create(int64_t num_blocks, int64_t block_size, int64_t num_kv_heads,
                             int64_t head_dim, tw_dtype dtype, tw_kv_cache** cache) {
  return create("cache", cache, [&](Arguments& given) -> tw::Result<tw::ops::PagedKVCache> {
    const tw::DType stored = given.dtype("the cache", dtype);
    TILEWRIGHT_TRY(given.status());
    return tw::ops::PagedKVCache::allocate(
        {num_blocks, block_size, num_kv_heads, head_dim, stored});
  });
}

tw_status tw_kv_cache_write(tw_kv_cache* cache, const tw_array* key, const tw_array* value,
                            const int64_t* slots, int64_t tokens) {
  return call_from_c([&](Arguments& given) {
    given.require("cache", cache);
    const tw::AnyArray keys = given.array("key", key);
    const tw::AnyArray values = given.array("value", value);
    const auto places = given.list("slots", slots, tokens);
    TILEWRIGHT_TRY(given.status());
    return cache->value.write(keys, values, places);
  });
}

void tw_kv_cache_free(tw_kv_cache* cache) { delete cache; }

tw_status tw_paged_attention(const tw_array* query, const tw_kv_cache* cache,
                             const tw_sequences* sequences, const tw_array* out,
                             const tw_attention_options* options) {
  return call_from_c([&](Arguments& given) {
    const tw::AnyArray queries = given.array("query", query);
    given.require("cache", cache);
    if (!given.require("sequences", sequences)) return given.status();
    const auto lengths = given.list("seq_lens", sequences->seq_lens, sequences->count);
    const tw::Index count = std::ssize(lengths);
    const tw::attention::Paged paged{
        given.matrix("block_table", sequences->block_table, count, sequences->max_blocks), lengths,
        given.list("query_start_loc", sequences->query_start_loc, count + 1)};
    const tw::AnyOutput result = given.output("out", out);
    const Options how(given, or_defaults(options), true);
    TILEWRIGHT_TRY(given.status());
    return tw::ops::paged_attention(queries, cache->value, paged, result, how.attention,
                                    how.scores);
  });
}
