#pragma once

#include "tilewright/ops/aicore.hpp"
#include "tilewright/ops/attention.hpp"
#include "tilewright/ops/feed_forward.hpp"

// The fused operators on the model of the Ascend AI Core, in the library tilewright::aicore. Each
// takes the arguments of the CPU's operator, and computes through the model's buffers. On an error,
// nothing has been written. Every time is an estimate.

namespace tilewright::ops::aicore {

/// It has no `lora`.
Result<Run> linear(const AnyArray& x, const LinearWeights& w, const AnyOutput& out,
                   const LinearOptions& options = {}, const Settings& settings = {});

Result<Run> quantized_linear(const QuantizedActivations& x, const LinearWeights& w,
                             const AnyOutput& out, const LinearOptions& options = {},
                             const Settings& settings = {});

Result<Run> attention(const AnyArray& query, const AnyArray& key, const AnyArray& value,
                      const AnyOutput& out, const AttentionOptions& options = {},
                      const ScoreOptions& scores = {}, const Settings& settings = {});

Result<Run> paged_attention(const AnyArray& query, const KVCache& cache,
                            const tilewright::attention::Paged& sequences, const AnyOutput& out,
                            const AttentionOptions& options = {}, const ScoreOptions& scores = {},
                            const Settings& settings = {});

Result<Run> ffn(const AnyArray& x, const FfnLayers& weights, const AnyOutput& out,
                const FfnOptions& options = {}, const Settings& settings = {});

Result<Run> moe(const AnyArray& x, const MoeWeights& weights, const Matrix<const Index>& topk_ids,
                const AnyArray& topk_weights, const AnyOutput& out, const FfnOptions& options = {},
                const Settings& settings = {});

// The rest check and time an operator of some shape, without doing its arithmetic.

struct AttentionProblem {
  Index batch;
  Index heads;
  Index queries;
  Index keys;
  Index head_size;
  Index key_heads = heads;
  Index value_size = head_size;
  bool causal = false;  ///< The last query is at the last key.

  /// If it is given, the keys are in a paged cache with blocks of this many.
  std::optional<Index> block_size{};

  Types types{};
};

Result<Run> simulate(const AttentionProblem& problem, const Settings& settings = {});

/// The experts of a MoE, to which the tokens go in equal numbers.
struct Routing {
  Index experts = 1;
  Index top_k = 1;
};

struct FfnProblem {
  Index tokens;
  Index hidden;
  Index intermediate;
  bool gated = true;
  std::optional<Routing> routing{};
  Types types{};
};

Result<Run> simulate(const FfnProblem& problem, const Settings& settings = {});

}  // namespace tilewright::ops::aicore
