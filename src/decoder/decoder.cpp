#include "tilewright/ops/decoder.hpp"

#include "../products/program_builder.hpp"
#include "../rows/row_work.hpp"
#include "tilewright/device/gemm_arguments.hpp"
#include "tilewright/ops/dist.hpp"
#include "tilewright/ops/norm.hpp"
#include "tilewright/ops/rows.hpp"
#include "tilewright/runtime/scratch_allocator.hpp"

namespace tilewright::ops {
namespace {

using tilewright::detail::ScratchAllocator;

Index outputs_of(const Projection& projection) { return projection.weights.layout().extent(1); }

/// Whether one launch can multiply by both, with one prepared copy of its input.
bool can_pair(const LinearWeights& first, const LinearWeights& second) {
  const Weights* const one = first.packed();
  const Weights* const other = second.packed();
  if (one == nullptr || other == nullptr || one->format() != other->format()) return false;
  return one->quantized() == nullptr ||
         tilewright::detail::share_activations(quantized_source(*one->quantized()),
                                               quantized_source(*other->quantized()));
}

/// The values between a layer's operators. Each is a matrix with a row for each token.
struct LayerBuffers {
  AnyOutput qkv;
  AnyOutput attended;
  AnyOutput kept_attended;  ///< Those of the kept tokens, if only some are kept.
  AnyOutput hidden;
  AnyOutput inner;  ///< A dense FFN's intermediate, or the router's logits.
  Matrix<Index> ids;
  Matrix<f32> shares;

  LayerBuffers(const AnyArray& x, const DecoderLayer& layer, const DecoderStep& step, Index kept,
               ScratchAllocator& memory) {
    const auto take = [&](Index rows, Index columns, DType dtype) {
      const Index stride = tilewright::detail::odd_line_stride(columns, dtype);
      return AnyOutput(memory.take<std::byte>(rows * stride * element_bytes(dtype)), dtype,
                       ArrayLayout(std::array{rows, columns}, std::array{stride, Index{1}}));
    };
    Index width = 0;
    for (const Projection& projection : layer.qkv) width += outputs_of(projection);
    const Index heads_width = layer.output.weights.layout().extent(0);
    hidden = take(kept, x.columns(), x.dtype());
    const ScratchAllocator after_hidden = memory;
    qkv = take(x.rows(), width, x.dtype());
    attended = take(x.rows(), heads_width, x.dtype());
    kept_attended = step.kept_tokens ? take(kept, heads_width, x.dtype()) : attended;
    // Attention's buffers are dead once the FFN begins, so the FFN's reuse their memory.
    const ScratchAllocator after_attention = std::exchange(memory, after_hidden);
    if (const auto* dense = std::get_if<GatedFfn>(&layer.ffn))  // f16 could overflow here.
      inner =
          take(kept, outputs_of(dense->up), x.dtype() == DType::bf16 ? DType::bf16 : DType::f32);
    if (const auto* routed = std::get_if<RoutedFfn>(&layer.ffn)) {
      inner = take(kept, routed->router.layout().extent(1), DType::f32);
      const Index choices = std::clamp<Index>(routed->top_k, 0, inner.columns() + 1);
      ids = row_major(memory.take<Index>(kept * choices), kept, choices);
      shares = row_major(memory.take<f32>(kept * choices), kept, choices);
    }
    if (after_attention.bytes() > memory.bytes()) memory = after_attention;
  }
};

/// One call of `decoder_layer`.
class LayerCall : LayerBuffers {
 public:
  LayerCall(const AnyArray& x, const DecoderLayer& layer, const KVCache& cache,
            const DecoderStep& step, const AnyOutput& out, ScratchAllocator memory)
      : LayerBuffers(x, layer, step, out.rows(), memory),
        x_(x),
        layer_(layer),
        cache_(cache),
        step_(step),
        out_(out),
        context_(step.attention.context) {}

  Status run() const {
    if (attended.columns() > 0) TILEWRIGHT_TRY(attend());  // A rank may have no heads.
    const bool has_ffn = layer_.ffn.index() > 0;
    const AnyOutput& sum = has_ffn ? hidden : out_;
    if (step_.kept_tokens) {
      TILEWRIGHT_TRY(gather_rows(attended, *step_.kept_tokens, kept_attended, context_));
      TILEWRIGHT_TRY(gather_rows(x_, *step_.kept_tokens, hidden, context_));
    }
    TILEWRIGHT_TRY(add_product(kept_attended, layer_.output, step_.kept_tokens ? hidden : x_, sum));
    if (const auto* dense = std::get_if<GatedFfn>(&layer_.ffn)) return feed_forward(*dense);
    return has_ffn ? feed_forward(std::get<RoutedFfn>(layer_.ffn)) : Status();
  }

 private:
  /// Views `count` heads of a matrix as [tokens, heads, size].
  AnyOutput heads_of(const AnyOutput& matrix, Index first, Index count) const {
    const Index size = cache_.keys.columns();
    return part_of(matrix, 0, {first * size, count * size})
        .with_layout(ArrayLayout(std::array{matrix.rows(), count, size},
                                 std::array{matrix.layout().stride(1), size, Index{1}}));
  }

  Status attend() const {
    const Index size = std::max<Index>(cache_.keys.columns(), 1);
    const Index heads = attended.columns() / size;
    const Index key_heads = cache_.heads();
    if (attended.columns() % size != 0 || qkv.columns() != (heads + 2 * key_heads) * size) {
      return invalid_value("qkv has ", qkv.columns(), " outputs and output has ",
                           attended.columns(), " inputs; they do not fit a cache with ", key_heads,
                           " heads of ", size);
    }
    for (Index first = 0; const Projection& own : layer_.qkv) {
      TILEWRIGHT_TRY(
          linear(x_, own.weights, part_of(qkv, 0, {first, outputs_of(own)}),
                 {.bias = own.bias, .execution = {context_}, .norm = layer_.attention_norm}));
      first += outputs_of(own);
    }
    const AnyOutput query = heads_of(qkv, 0, heads);
    const AnyOutput key = heads_of(qkv, heads, key_heads);
    if (layer_.query_norm)
      TILEWRIGHT_TRY(normalize(query, *layer_.query_norm, query, {}, context_));
    if (layer_.key_norm) TILEWRIGHT_TRY(normalize(key, *layer_.key_norm, key, {}, context_));
    const AnyOutput both = heads_of(qkv, 0, heads + key_heads);
    TILEWRIGHT_TRY(rope(both, step_.rope, both, context_));
    TILEWRIGHT_TRY(
        cache_.write(key, heads_of(qkv, heads + key_heads, key_heads), step_.slots, {}, context_));

    const AnyOutput result = heads_of(attended, 0, heads);
    if (const auto* paged = std::get_if<attention::Paged>(&step_.sequences))
      return paged_attention(query, cache_, *paged, result, step_.attention, step_.scores);
    return attend_evenly(query, std::get<EvenBatch>(step_.sequences).length, result);
  }

  Status attend_evenly(const AnyOutput& query, Index length, const AnyOutput& result) const {
    const Index batch = cache_.blocks();
    if (batch == 0 || x_.rows() % batch != 0 || length < 0 || length > cache_.block_size() ||
        cache_.key_scales || cache_.value_scales) {
      return invalid_value("an even batch of ", x_.rows(), " tokens and ", length,
                           " keys needs a cache without scales, with a block for each sequence");
    }
    const auto by_sequence = [&](const AnyOutput& tokens) {
      ArrayLayout layout = tokens.layout();
      layout.set(3, batch, x_.rows() / batch * layout.stride(2));
      layout.set(2, x_.rows() / batch, layout.stride(2));
      return tilewright::detail::swap_heads(tokens.with_layout(layout));
    };
    const auto filled = [&](const AnyOutput& blocks) {
      return tilewright::detail::swap_heads(part_of(blocks, 2, {0, length}));
    };
    return attention(by_sequence(query), filled(cache_.keys), filled(cache_.values),
                     by_sequence(result), step_.attention, step_.scores);
  }

  /// to = residual + projection(from), summed over the ranks.
  Status add_product(const AnyArray& from, const Projection& projection, const AnyArray& residual,
                     const AnyOutput& to) const {
    if (step_.team == nullptr) {
      return linear(from, projection.weights, to,
                    {.bias = projection.bias, .residual = residual, .execution = {context_}});
    }
    return dist::matmul_all_reduce(
        *step_.team, from, projection.weights, to,
        {.bias = projection.bias, .residual = residual, .execution = {context_}});
  }

  /// The FFN is two launches and not `ffn`. Its workers then read slices of the output's columns,
  /// and have no partial sums to add up however many they are.
  Status feed_forward(const GatedFfn& ffn) const {
    const bool is_pair = can_pair(ffn.gate.weights, ffn.up.weights);
    LinearOptions options{.execution = {context_}, .norm = layer_.ffn_norm};
    if (!is_pair) TILEWRIGHT_TRY(linear(hidden, ffn.up.weights, inner, options));

    epilogue::Program gated;
    const auto biased = [&](epilogue::Program::Value sum, const Projection& own) {
      return own.bias ? gated.call(add, sum, gated.load(*own.bias, "a bias")) : sum;
    };
    const auto gate =
        detail::activated(gated, biased(gated.accumulator(), ffn.gate), ffn.activation);
    gated.call(multiply, gate, biased(is_pair ? gated.accumulator(1) : gated.load(inner), ffn.up));
    options.epilogue = &gated;
    if (is_pair) options.second_w = ffn.up.weights;
    TILEWRIGHT_TRY(linear(hidden, ffn.gate.weights, inner, options));
    return add_product(inner, ffn.down, hidden, out_);
  }

  Status feed_forward(const RoutedFfn& ffn) const {
    Context exact = context_;  // A rounding error would pick another expert.
    exact.fast_math = false;
    TILEWRIGHT_TRY(
        linear(hidden, ffn.router, inner, {.execution = {exact}, .norm = layer_.ffn_norm}));
    TILEWRIGHT_TRY(
        route(inner, ids, shares, {.renormalize = ffn.renormalize, .context = context_}));
    FfnOptions options{.norm = layer_.ffn_norm, .context = context_};
    if (step_.team == nullptr || step_.team->rank() == 0) options.residual = hidden;
    TILEWRIGHT_TRY(moe(hidden, ffn.experts, ids, shares, out_, options));
    return step_.team != nullptr ? dist::all_reduce(*step_.team, out_, out_, context_) : Status();
  }

  const AnyArray& x_;
  const DecoderLayer& layer_;
  const KVCache& cache_;
  const DecoderStep& step_;
  const AnyOutput& out_;
  const Context& context_;
};

/// Checks the shapes that are first used after the cache has been written.
Status check_later_shapes(const DecoderLayer& layer, Index hidden) {
  const auto check = [](std::string_view name, const LinearWeights& weights, Index n, Index k) {
    const ArrayLayout own = weights.layout();
    if (own.rank() == 2 && own.extent(1) == n && own.extent(0) == k) return Status();
    return invalid_value(name, " has shape ", own.shape_text(), "; it must be [", n, ", ", k, "]");
  };
  const LinearWeights& output = layer.output.weights;
  TILEWRIGHT_TRY(check("output", output, hidden, output.layout().extent(0)));
  if (const auto* routed = std::get_if<RoutedFfn>(&layer.ffn))
    return check("router", routed->router, routed->router.layout().extent(1), hidden);
  if (const auto* dense = std::get_if<GatedFfn>(&layer.ffn)) {
    const Index inner = outputs_of(dense->up);
    TILEWRIGHT_TRY(check("up", dense->up.weights, inner, hidden));
    TILEWRIGHT_TRY(check("gate", dense->gate.weights, inner, hidden));
    TILEWRIGHT_TRY(check("down", dense->down.weights, hidden, inner));
  }
  return {};
}

/// The memory in which a graph's layers take turns to keep their buffers.
struct LayerMemory {
  Buffer buffer;
};

}  // namespace

Status decoder_layer(const AnyArray& x, const DecoderLayer& layer, const KVCache& cache,
                     const DecoderStep& step, const AnyOutput& out) {
  TILEWRIGHT_TRY(tilewright::detail::check_array("x", x));
  TILEWRIGHT_TRY(tilewright::detail::check_rank("x", x.layout(), 2, "[tokens, hidden]"));
  const Index kept = step.kept_tokens ? std::ssize(*step.kept_tokens) : x.rows();
  TILEWRIGHT_TRY(tilewright::detail::check_matrix("out", out, kept, x.columns()));
  TILEWRIGHT_TRY(check_later_shapes(layer, x.columns()));
  if (step.kept_tokens) {
    TILEWRIGHT_TRY(detail::check_indices([&] { return GraphArrays().read(*step.kept_tokens); },
                                         [tokens = *step.kept_tokens, count = x.rows()] {
                                           return detail::check_row_numbers("kept_tokens", tokens,
                                                                            count);
                                         }));
  }
  ScratchAllocator counted;
  static_cast<void>(LayerBuffers(x, layer, step, kept, counted));
  const Index bytes = counted.bytes() + cache_line_bytes;
  const auto run_in = [&](std::byte* memory) {
    return LayerCall(x, layer, cache, step, out, ScratchAllocator(memory)).run();
  };

  Graph* const graph = detail::recording;
  if (graph == nullptr) {
    Status status;
    TILEWRIGHT_TRY(tilewright::detail::with_kept_workspace<LayerMemory>(
        bytes, [&](std::byte* memory) { status = run_in(memory); }));
    return status;
  }
  const LayerMemory* memory = graph->find_kept<LayerMemory>(
      [&](const LayerMemory& own) { return own.buffer.size() >= bytes; });
  if (memory == nullptr) {
    Result<Buffer> buffer = Buffer::allocate(bytes, "a decoder layer's buffers");
    TILEWRIGHT_TRY(buffer.status());
    memory = &graph->keep(LayerMemory{std::move(*buffer)});
  }
  return graph->all_or_none([&] { return run_in(memory->buffer.data()); });
}

}  // namespace tilewright::ops
