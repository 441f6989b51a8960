#include "layer_call.hpp"

namespace tilewright::ops::detail {
namespace {

using tilewright::detail::swap_heads;

/// Checks that the step's sequences suit the layer's state. Returns its cache, or null.
Result<const KVCache*> cache_of(const LayerCall& call, Index tokens) {
  const KVCache* const cache = std::get_if<KVCache>(&call.state);
  if ((cache == nullptr) != std::holds_alternative<attention::Varlen>(call.step.sequences))
    return invalid_value("attention needs a KV cache, or else Varlen sequences, and not both");
  const auto* const even = std::get_if<EvenBatch>(&call.step.sequences);
  if (even != nullptr &&
      (cache->blocks() == 0 || tokens % cache->blocks() != 0 || cache->key_scales ||
       cache->value_scales ||
       !tilewright::detail::check_within("keys", even->keys, cache->block_size()).ok())) {
    return invalid_value("an even batch of ", tokens, " tokens and ", even->keys.end(),
                         " keys needs a cache without scales, with a block for each sequence");
  }
  return cache;
}

/// `query` and `out` are [tokens, heads, size], and the others [sequences, keys, heads, size].
Status attend_evenly(const AnyArray& query, const AnyArray& keys, const AnyArray& values,
                     const AnyOutput& out, const AttentionOptions& options,
                     const ScoreOptions& scores) {
  const Index sequences = keys.layout().extent(3);
  return attention(swap_heads(split_axis(query, 2, sequences)), swap_heads(keys),
                   swap_heads(values), swap_heads(split_axis(out, 2, sequences)), options, scores);
}

Status attend(const LayerStep& step, const KVCache* cache, const AnyArray& query,
              const AnyArray& key, const AnyArray& value, const AnyOutput& out) {
  if (cache == nullptr) {
    return attention_varlen(query, key, value, std::get<attention::Varlen>(step.sequences), out,
                            step.attention, step.scores);
  }
  TILEWRIGHT_TRY(cache->write(key, value, step.slots, {}, step.attention.context));
  if (const auto* paged = std::get_if<attention::Paged>(&step.sequences))
    return paged_attention(query, *cache, *paged, out, step.attention, step.scores);
  const Range keys = std::get<EvenBatch>(step.sequences).keys;
  return attend_evenly(query, part_of(cache->keys, 2, keys), part_of(cache->values, 2, keys), out,
                       step.attention, step.scores);
}

/// One call of latent attention, once its queries and its cache are ready.
struct LatentCall {
  LayerCall& call;
  const LatentAttention& mixer;
  const KVCache& cache;
  AttentionOptions options;
  AnyOutput query;  ///< [tokens, heads, plain + rotated]
  AnyOutput out;    ///< [tokens, heads, value size]

  Index rank() const { return mixer.expansion.columns(); }
  Index rotated() const { return cache.keys.columns() - rank(); }
  Index plain() const { return query.columns() - rotated(); }

  AnyOutput take_heads(Index rows, Index size) const {
    return split_axis(call.take(rows, mixer.heads * size), 0, mixer.heads);
  }

  /// Expands the cache into each head's keys and values, which suits many queries.
  Status attend_expanded(Range keys) const {
    const Index batch = cache.blocks();
    const AnyOutput cached = part_of(cache.keys, 2, keys);
    const AnyOutput both =
        split_axis(call.take(batch * keys.size, mixer.expansion.rows()), 1, batch);
    const AnyOutput whole = split_axis(take_heads(batch * keys.size, query.columns()), 2, batch);
    const AnyOutput compressed =
        part_of(cached.with_layout(cached.layout().without_axis(1)), 0, {0, rank()});
    TILEWRIGHT_TRY(call.project({compressed}, {mixer.expansion}, {both}));
    Columns expanded(split_axis(both, 0, mixer.heads));
    TILEWRIGHT_TRY(call.copy(expanded.take(plain()), part_of(whole, 0, {0, plain()})));
    TILEWRIGHT_TRY(call.copy(part_of(cached, 0, {rank(), rotated()}),
                             part_of(whole, 0, {plain(), rotated()})));
    return call.run([&] {
      return attend_evenly(query, whole, expanded.take(out.columns()), out, options,
                           call.step.scores);
    });
  }

  /// Multiplies the expansion into the queries and the results, and so reads the cache as it is.
  Status attend_absorbed(const attention::Paged& sequences) const {
    const Index tokens = query.layout().extent(2);
    const AnyOutput absorbed = take_heads(tokens, rank() + rotated());
    const AnyOutput attended = take_heads(tokens, rank());
    const AnyArray weights = split_axis(mixer.expansion, 1, mixer.heads);
    const MatmulOptions how{.execution = {call.context}};
    TILEWRIGHT_TRY(call.copy(part_of(query, 0, {plain(), rotated()}),
                             part_of(absorbed, 0, {rank(), rotated()})));
    return call.run([&] {
      TILEWRIGHT_TRY(matmul(swap_heads(part_of(query, 0, {0, plain()})),
                            part_of(weights, 1, {0, plain()}),
                            swap_heads(part_of(absorbed, 0, {0, rank()})), how));
      TILEWRIGHT_TRY(
          paged_attention(absorbed, cache, sequences, attended, options, call.step.scores));
      return matmul(swap_heads(attended),
                    part_of(weights, 1, {plain(), out.columns()}).transposed(), swap_heads(out),
                    how);
    });
  }
};

/// Rotates `x`, which is [tokens, heads, size], in place.
Status rotate(LayerCall& call, const AnyOutput& x, bool separates_pairs = false) {
  if (!call.step.rope) return {};
  AnyOutput from = x;
  if (separates_pairs) {
    from = split_axis(call.take(x.layout().extent(2), x.rows() * x.columns()), 0, x.rows());
    TILEWRIGHT_TRY(
        call.copy(split_axis(x, 0, x.columns() / 2).transposed(), split_axis(from, 0, 2)));
  }
  return call.run([&] { return rope(from, *call.step.rope, x, call.context); });
}

}  // namespace

Result<AnyOutput> mix(LayerCall& call, const SelfAttention& mixer, const LayerInput& input,
                      Index width) {
  const AnyOutput mixed = call.take(input.x.rows(), width);
  if (width == 0) return mixed;  // A rank may have no heads.
  const Result<const KVCache*> cache = cache_of(call, input.x.rows());
  TILEWRIGHT_TRY(cache.status());
  const Result<AnyOutput> qkv = call.project(input, mixer.qkv);
  TILEWRIGHT_TRY(qkv.status());
  const Index size = mixer.head_size;
  const Index rest = qkv->columns() - (mixer.gated ? 2 : 1) * width;
  if (size < 1 || width % size != 0 || rest < 1 || rest % (2 * size) != 0) {
    return invalid_value("qkv has ", qkv->columns(), " outputs and output has ", width,
                         " inputs; they do not fit heads of ", size);
  }
  const Index heads = width / size;
  const Index key_heads = rest / (2 * size);
  Columns parts(*qkv);
  Columns query_and_gate(parts.take(heads, (mixer.gated ? 2 : 1) * size));
  const AnyOutput query = query_and_gate.take(size);
  const AnyOutput key = parts.take(key_heads, size);
  const AnyOutput value = parts.take(key_heads, size);
  const AnyOutput out = split_axis(mixed, 0, heads);

  TILEWRIGHT_TRY(call.normalize_in_place(query, mixer.query_norm));
  TILEWRIGHT_TRY(call.normalize_in_place(key, mixer.key_norm));
  if (mixer.gated) TILEWRIGHT_TRY(rotate(call, query));
  TILEWRIGHT_TRY(rotate(call, mixer.gated ? key : Columns(*qkv).take(heads + key_heads, size)));
  TILEWRIGHT_TRY(call.run([&] { return attend(call.step, *cache, query, key, value, out); }));
  if (mixer.gated)
    TILEWRIGHT_TRY(call.apply_gate(query_and_gate.take(size), Activation::sigmoid, out, out));
  return mixed;
}

Result<AnyOutput> mix(LayerCall& call, const LatentAttention& mixer, const LayerInput& input,
                      Index width) {
  const Index tokens = input.x.rows();
  const Result<const KVCache*> found = cache_of(call, tokens);
  TILEWRIGHT_TRY(found.status());
  const KVCache* const cache = *found;
  const Index heads = mixer.heads;
  const Index rank = mixer.expansion.columns();
  const Index rotated = outputs_of(mixer.latent) - rank;
  const Index queries = outputs_of(mixer.query);
  if (heads < 1 || width % heads != 0 || queries % heads != 0 || rotated < 0 || rotated % 2 != 0 ||
      rotated > queries / heads || mixer.expansion.layout().rank() != 2 ||
      mixer.expansion.rows() != queries - heads * rotated + width)
    return invalid_value("latent attention's weights do not fit ", heads, " heads");
  if (cache == nullptr || !cache->is_latent() || cache->heads() != 1 ||
      cache->keys.columns() != rank + rotated || cache->values.columns() != rank) {
    return invalid_value("latent attention needs a latent cache, with one head of ", rank + rotated,
                         " and values of ", rank);
  }

  const AnyOutput mixed = call.take(tokens, width);
  const AnyOutput latent = call.take(tokens, rank + rotated);
  const AnyOutput query = call.take(tokens, queries);
  LayerInput source = input;
  if (mixer.query_down) {
    const AnyOutput narrow = call.take(tokens, outputs_of(*mixer.query_down));
    TILEWRIGHT_TRY(call.project(input, *mixer.query_down, {narrow}));
    source = {narrow, mixer.query_norm};
  }
  TILEWRIGHT_TRY(call.project(input, mixer.latent, {latent}));
  TILEWRIGHT_TRY(call.project(source, mixer.query, {query}));

  LatentCall own{call,
                 mixer,
                 *cache,
                 call.step.attention,
                 split_axis(query, 0, heads),
                 split_axis(mixed, 0, heads)};
  if (!own.options.scale) own.options.scale = 1 / std::sqrt(static_cast<f32>(own.query.columns()));
  const AnyOutput key = split_axis(latent, 0, 1);
  TILEWRIGHT_TRY(call.normalize_in_place(part_of(key, 0, {0, rank}), mixer.latent_norm));
  TILEWRIGHT_TRY(rotate(call, part_of(key, 0, {rank, rotated}), mixer.separates_pairs));
  TILEWRIGHT_TRY(
      rotate(call, part_of(own.query, 0, {own.plain(), rotated}), mixer.separates_pairs));
  TILEWRIGHT_TRY(
      call.run([&] { return cache->write(key, {}, call.step.slots, {}, call.context); }));
  const auto* const paged = std::get_if<attention::Paged>(&call.step.sequences);
  TILEWRIGHT_TRY(paged != nullptr
                     ? own.attend_absorbed(*paged)
                     : own.attend_expanded(std::get<EvenBatch>(call.step.sequences).keys));
  return mixed;
}

}  // namespace tilewright::ops::detail
