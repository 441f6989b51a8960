#include "../rows/row_work.hpp"
#include "layer_call.hpp"
#include "tilewright/runtime/workspace.hpp"

namespace tilewright::ops {
namespace {

using detail::LayerCall;
using detail::LayerInput;
using detail::LayerOutput;

/// Returns the input of a mixer or an FFN. Its products apply the norm, unless x must be converted.
Result<LayerInput> branch_input(LayerCall& call, const AnyArray& x, const Norms& norms) {
  if (x.dtype() == call.dtype) return LayerInput{x, norms.input};
  const AnyOutput converted = call.take(x.rows(), x.columns());
  TILEWRIGHT_TRY(call.copy(x, converted));
  return LayerInput{converted, norms.input};
}

/// Adds what `branch(LayerOutput)` makes to `residual`, with the norms that come after it.
Status add_branch(LayerCall& call, const AnyArray& residual, const Norms& norms,
                  const AnyOutput& out, const auto& branch) {
  if (norms.output) {
    const AnyOutput own = call.take(out.rows(), out.columns());
    TILEWRIGHT_TRY(branch(LayerOutput{own}));
    TILEWRIGHT_TRY(call.normalize_in_place(own, norms.output));
    TILEWRIGHT_TRY(call.compute(out, [&](epilogue::Program& program) {
      const auto left = program.load(residual);
      program.call(add, left, program.load(own));
    }));
  } else {
    TILEWRIGHT_TRY(branch(LayerOutput{out, residual}));
  }
  return call.normalize_in_place(out, norms.sum);
}

/// Returns the rows of the tokens that go on after the mixer.
Result<AnyArray> kept_rows(LayerCall& call, const AnyArray& all) {
  const auto& kept = call.step.kept_tokens;
  if (!kept) return all;
  const AnyOutput own = call.take(std::ssize(*kept), all.columns(), all.dtype());
  TILEWRIGHT_TRY(call.run([&] { return gather_rows(all, *kept, own, call.context); }));
  return AnyArray(own);
}

Status pass_through(LayerCall& call, const AnyArray& x, const Layer& layer, const AnyOutput& out) {
  const Result<AnyArray> residual = kept_rows(call, x);
  TILEWRIGHT_TRY(residual.status());
  const bool has_ffn = layer.ffn.index() > 0;
  const AnyOutput hidden = has_ffn ? call.take(out.rows(), out.columns(), out.dtype()) : out;
  TILEWRIGHT_TRY(call.scoped([&] {
    const Result<LayerInput> input = branch_input(call, x, layer.mixer_norms);
    TILEWRIGHT_TRY(input.status());
    const Result<AnyOutput> mixed = std::visit(
        [&](const auto& mixer) {
          return mix(call, mixer, *input, detail::inputs_of(layer.output));
        },
        layer.mixer);
    TILEWRIGHT_TRY(mixed.status());
    const Result<AnyArray> kept = kept_rows(call, *mixed);
    TILEWRIGHT_TRY(kept.status());
    return add_branch(call, *residual, layer.mixer_norms, hidden, [&](const LayerOutput& to) {
      return call.project_and_sum_ranks(*kept, layer.output, to);
    });
  }));
  if (!has_ffn) return {};

  const Result<LayerInput> input =
      branch_input(call, layer.parallel ? *residual : AnyArray(hidden), layer.ffn_norms);
  TILEWRIGHT_TRY(input.status());
  return add_branch(call, hidden, layer.ffn_norms, out, [&](const LayerOutput& to) {
    const auto* const dense = std::get_if<DenseFfn>(&layer.ffn);
    return dense != nullptr ? feed_forward(call, *dense, *input, to)
                            : feed_forward(call, std::get<RoutedFfn>(layer.ffn), *input, to);
  });
}

/// The memory in which a graph's layers take turns to keep their buffers.
struct LayerMemory {
  Buffer buffer;
};

}  // namespace

Status transformer_layer(const AnyArray& x, const Layer& layer, const LayerState& state,
                         const LayerStep& step, const AnyOutput& out) {
  const DType dtype = step.dtype.value_or(x.dtype());
  TILEWRIGHT_TRY(tilewright::detail::check_array("x", x));
  TILEWRIGHT_TRY(tilewright::detail::check_rank("x", x.layout(), 2, "[tokens, hidden]"));
  TILEWRIGHT_TRY(tilewright::detail::check_type("dtype", dtype, tilewright::detail::Kinds::floats));
  const Index kept = step.kept_tokens ? std::ssize(*step.kept_tokens) : x.rows();
  TILEWRIGHT_TRY(tilewright::detail::check_matrix("out", out, kept, x.columns()));
  if (step.kept_tokens) {
    TILEWRIGHT_TRY(detail::check_indices([&] { return GraphArrays().read(*step.kept_tokens); },
                                         [tokens = *step.kept_tokens, count = x.rows()] {
                                           return detail::check_row_numbers("kept_tokens", tokens,
                                                                            count);
                                         }));
  }
  LayerCall sizing(state, step, dtype, nullptr);
  TILEWRIGHT_TRY(pass_through(sizing, x, layer, out));
  const Index bytes = sizing.bytes() + cache_line_bytes;
  const auto run_in = [&](std::byte* memory) {
    LayerCall call(state, step, dtype, memory);
    return pass_through(call, x, layer, out);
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
    Result<Buffer> buffer = Buffer::allocate(bytes, "a layer's buffers");
    TILEWRIGHT_TRY(buffer.status());
    memory = &graph->keep(LayerMemory{std::move(*buffer)});
  }
  return graph->all_or_none([&] { return run_in(memory->buffer.data()); });
}

}  // namespace tilewright::ops
