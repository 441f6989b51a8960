#pragma once

#include "tilewright/attention/plan.hpp"
#include "tilewright/ops/kv_cache.hpp"

// The ready attention: tw::Attention, compiled once for every type. On an error, nothing has been
// written.

namespace tilewright::ops {

/// What is done to the scaled scores, in this order. The arrays are borrowed.
struct ScoreOptions {
  /// softcap × tanh(score / softcap), unless it is 0.
  std::optional<f32> softcap{};

  /// [heads] or [sequences, heads]. A score loses slope × the key's distance from the query's
  /// position.
  std::optional<AnyArray> alibi_slopes{};

  /// It broadcasts to [..., heads, queries, keys]. Floats are added; of u8, 0 hides a key. For
  /// `paged_attention` it is [sequences, heads, most queries, most keys]. `attention_varlen` takes
  /// none.
  std::optional<AnyArray> mask{};
};

/// The result's shape for `attention`, as a contiguous layout.
Result<ArrayLayout> attention_shape(const ArrayLayout& query, const ArrayLayout& key,
                                    const ArrayLayout& value);

/// Computes attention for arrays of [..., heads, tokens, size].
Status attention(const AnyArray& query, const AnyArray& key, const AnyArray& value,
                 const AnyOutput& out, const AttentionOptions& options = {},
                 const ScoreOptions& scores = {});

/// Computes attention for sequences of different lengths, in arrays of [tokens, heads, size].
Status attention_varlen(const AnyArray& query, const AnyArray& key, const AnyArray& value,
                        const attention::Varlen& sequences, const AnyOutput& out,
                        const AttentionOptions& options = {}, const ScoreOptions& scores = {});

/// Computes attention over a paged cache, which is only read. `query` is [tokens, heads, size].
Status paged_attention(const AnyArray& query, const KVCache& cache,
                       const attention::Paged& sequences, const AnyOutput& out,
                       const AttentionOptions& options = {}, const ScoreOptions& scores = {});

/// As above, for cache arrays that may be const, each [blocks, block size, heads, size].
Status paged_attention(const AnyArray& query, const ScaledArray& key_cache,
                       const ScaledArray& value_cache, const attention::Paged& sequences,
                       const AnyOutput& out, const AttentionOptions& options = {},
                       const ScoreOptions& scores = {});

/// Returns the plan that `paged_attention` would make, for a step's layers to share as an option.
Result<AttentionPlan> plan_attention(const AnyArray& query, const KVCache& cache,
                                     const attention::Paged& sequences, const AnyOutput& out,
                                     const AttentionOptions& options = {});

/// The attention of some queries over a subset of their keys, with its log-sum-exp.
struct PartialAttention {
  AnyArray out;
  AnyArray lse;
};

/// Merges the parts into the attention over all their keys. `out` and `lse` may be those of a part.
Status merge_attention(std::span<const PartialAttention> parts, const AnyOutput& out,
                       const std::optional<AnyOutput>& lse = std::nullopt,
                       const Context& context = {});

}  // namespace tilewright::ops
