#include "tilewright/ops/attention.hpp"

#include "../recording.hpp"
#include "tilewright/device/attention.hpp"
#include "tilewright/ops/tuning.hpp"
#include "variants.hpp"

namespace tilewright::ops {
namespace {

using tilewright::detail::broadcasts;
using tilewright::detail::check_array;
using tilewright::detail::check_output;

/// `shape` is that of all the scores: [..., heads, queries, keys].
Status check_mask(const AnyArray& mask, const ArrayLayout& shape) {
  if (mask.dtype() != DType::u8)
    TILEWRIGHT_TRY(tilewright::detail::check_type("unless it is boolean, attn_mask", mask.dtype(),
                                                  tilewright::detail::Kinds::floats));
  TILEWRIGHT_TRY(check_array("attn_mask", mask, tilewright::detail::Kinds::any));
  if (broadcasts(mask.layout(), shape)) return {};
  return invalid_value("attn_mask has shape ", mask.layout().shape_text(),
                       "; it must broadcast to ", shape.shape_text());
}

Status check_scores(const ScoreOptions& scores, Index sequences, Index heads, const AnyArray& out,
                    const std::optional<AnyOutput>& lse) {
  if (const f32 cap = scores.softcap.value_or(0); cap != 0 && !(std::isnormal(cap) && cap > 0))
    return invalid_value("softcap is ", std::to_string(*scores.softcap),
                         "; it must be positive and finite, or 0 for none");
  if (const auto& slopes = scores.alibi_slopes) {
    TILEWRIGHT_TRY(check_array("alibi_slopes", *slopes));
    if (slopes->columns() != heads ||
        !broadcasts(slopes->layout(), ArrayLayout(std::array{sequences, heads}))) {
      return invalid_value("alibi_slopes has shape ", slopes->layout().shape_text(),
                           "; it must be [", heads, "] or [", sequences, ", ", heads, "]");
    }
  }
  const auto apart = [&](std::string_view name, const AnyArray& written) {
    TILEWRIGHT_TRY(check_array(name, written));
    return check_output(name, written,
                        {{"attn_mask", scores.mask}, {"alibi_slopes", scores.alibi_slopes}});
  };
  TILEWRIGHT_TRY(apart("out", out));
  return lse ? apart("lse", *lse) : Status();
}

/// Checks that each length counts the new tokens, as otherwise every query would be misaligned. A
/// length of 0 is padding.
Status check_new_tokens_count(const attention::Paged& sequences, Index tokens) {
  const auto& [table, lengths, starts] = sequences;
  TILEWRIGHT_TRY(attention::detail::check_starts("query_start_loc", starts, tokens));
  for (std::size_t i = 0; i < lengths.size() && i + 1 < starts.size(); ++i) {
    if (const Index queries = starts[i + 1] - starts[i]; lengths[i] > 0 && lengths[i] < queries) {
      return invalid_value("seq_lens[", i, "] is ", lengths[i], "; it must count the sequence's ",
                           queries, " new tokens too");
    }
  }
  return {};
}

/// Checks that the mask has a row for each query of a sequence, and a column for each key.
Status check_mask_covers(const AnyArray& mask, const attention::Paged& sequences, Index tokens) {
  const auto& [table, lengths, starts] = sequences;
  TILEWRIGHT_TRY(attention::detail::check_starts("query_start_loc", starts, tokens));
  for (std::size_t i = 0; i < lengths.size() && i + 1 < starts.size(); ++i) {
    const Index queries = starts[i + 1] - starts[i];
    if (lengths[i] <= mask.columns() && (queries <= mask.rows() || mask.rows() == 1)) continue;
    return invalid_value("attn_mask has shape ", mask.layout().shape_text(), "; it must cover the ",
                         queries, " queries and ", lengths[i], " keys of sequence ", i);
  }
  return {};
}

/// Returns the options with the process's tuning, if they have none of their own.
Result<AttentionOptions> tuned(AttentionOptions options) {
  if (options.tuning != nullptr) return options;
  const Result<const Tuning*> tuning = default_tuning();
  TILEWRIGHT_TRY(tuning.status());
  options.tuning = *tuning;
  return options;
}

template <class Layout>
Status run(const AnyArray& query, const ScaledArray& key, const ScaledArray& value,
           const AnyOutput& out, const Layout& layout, const AttentionOptions& options,
           const ScoreOptions& given_scores) {
  const ScoreOptions& scores = detail::kept(given_scores);
  const Result<AttentionOptions> own = tuned(options);
  TILEWRIGHT_TRY(own.status());
  const auto with = [&]<class Variant>(const Variant& variant) {
    const Attention<void, Variant> composition(*own, variant);
    if (detail::recording == nullptr) return composition.run(query, key, value, out, layout);
    return composition.record(*detail::recording, query, key, value, out, layout,
                              GraphArrays().read(scores.mask, scores.alibi_slopes));
  };
  if constexpr (std::same_as<Layout, attention::Varlen>) {
    if (scores.mask)
      return invalid_value("a mask is given; only dense and paged attention take one");
  } else if (scores.mask) {
    const auto masked = [&]<class T>(T) {
      return with(detail::Masked<T>{scores, Layout::tokens_first});
    };
    return scores.mask->dtype() == DType::u8 ? masked(u8{})
                                             : with_element(scores.mask->dtype(), masked);
  }
  return scores.softcap.value_or(0) != 0 || scores.alibi_slopes ? with(detail::Biased{scores})
                                                                : with(attention::Plain{});
}

}  // namespace

Result<ArrayLayout> attention_shape(const ArrayLayout& query, const ArrayLayout& key,
                                    const ArrayLayout& value) {
  if (std::min({query.rank(), key.rank(), value.rank()}) < 2 ||
      std::max(query.rank(), key.rank()) > max_rank) {
    return invalid_value("query, key and value have shapes ", query.shape_text(), ", ",
                         key.shape_text(), " and ", value.shape_text(),
                         "; each must be [..., heads, tokens, size]");
  }
  return tilewright::detail::contiguous_layout(std::max(query.rank(), key.rank()), [&](int axis) {
    if (axis == 0) return value.extent(0);
    return axis > 2 && query.extent(axis) == 1 ? key.extent(axis) : query.extent(axis);
  });
}

Status attention(const AnyArray& query, const AnyArray& key, const AnyArray& value,
                 const AnyOutput& out, const AttentionOptions& options,
                 const ScoreOptions& scores) {
  TILEWRIGHT_TRY(check_array("key", key));
  const Result<ArrayLayout> result = attention_shape(query.layout(), key.layout(), value.layout());
  TILEWRIGHT_TRY(result.status());
  TILEWRIGHT_TRY(tilewright::detail::check_shaped("out", out, *result));
  ArrayLayout shape = *result;
  shape.set(0, key.rows(), 1);
  if (scores.mask) TILEWRIGHT_TRY(check_mask(*scores.mask, shape));
  TILEWRIGHT_TRY(
      check_scores(scores, shape.without_axis(2).batch_count(), shape.extent(2), out, options.lse));
  return run(query, key, value, out, attention::Dense{}, options, scores);
}

Status attention_varlen(const AnyArray& query, const AnyArray& key, const AnyArray& value,
                        const attention::Varlen& sequences, const AnyOutput& out,
                        const AttentionOptions& options, const ScoreOptions& scores) {
  TILEWRIGHT_TRY(check_array("key", key));
  TILEWRIGHT_TRY(
      check_scores(scores, std::ssize(sequences.cu_seqlens_q) - 1, query.rows(), out, options.lse));
  return run(query, key, value, out, sequences, options, scores);
}

Status paged_attention(const AnyArray& query, const KVCache& cache,
                       const attention::Paged& sequences, const AnyOutput& out,
                       const AttentionOptions& options, const ScoreOptions& scores) {
  TILEWRIGHT_TRY(cache.check());
  detail::kept(cache.memory);
  return paged_attention(query, {cache.keys, cache.key_scales}, {cache.values, cache.value_scales},
                         sequences, out, options, scores);
}

Status paged_attention(const AnyArray& query, const ScaledArray& key_cache,
                       const ScaledArray& value_cache, const attention::Paged& sequences,
                       const AnyOutput& out, const AttentionOptions& options,
                       const ScoreOptions& scores) {
  TILEWRIGHT_TRY(check_array("key_cache", key_cache.values, tilewright::detail::Kinds::cached));
  TILEWRIGHT_TRY(
      check_scores(scores, std::ssize(sequences.seq_lens), query.rows(), out, options.lse));
  if (const auto& mask = scores.mask) {
    TILEWRIGHT_TRY(
        check_mask(*mask, ArrayLayout(std::array{std::ssize(sequences.seq_lens), query.rows(),
                                                 mask->rows(), mask->columns()})));
    TILEWRIGHT_TRY(
        detail::check_indices([&] { return sequences.indices(); },
                              [own = *mask, sequences, tokens = query.layout().extent(2)] {
                                return check_mask_covers(own, sequences, tokens);
                              }));
  }
  if (options.causal && query.layout().rank() == 3) {
    TILEWRIGHT_TRY(detail::check_indices([&] { return sequences.indices(); },
                                         [sequences, tokens = query.layout().extent(2)] {
                                           return check_new_tokens_count(sequences, tokens);
                                         }));
  }
  return run(query, key_cache, value_cache, out, sequences, options, scores);
}

Result<AttentionPlan> plan_attention(const AnyArray& query, const KVCache& cache,
                                     const attention::Paged& sequences, const AnyOutput& out,
                                     const AttentionOptions& options) {
  TILEWRIGHT_TRY(cache.check());
  const Result<AttentionOptions> own = tuned(options);
  TILEWRIGHT_TRY(own.status());
  return Attention<void>(*own).plan(query, cache.keys, cache.values, out, sequences);
}

}  // namespace tilewright::ops
