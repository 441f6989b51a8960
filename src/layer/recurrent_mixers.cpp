#include "layer_call.hpp"
#include "tilewright/ops/recurrent.hpp"

namespace tilewright::ops::detail {
namespace {

using epilogue::Program;

/// Multiplies x, which is [sequences, tokens, columns], by any padding mask of the step.
Status zero_padding(const LayerCall& call, const AnyOutput& x) {
  if (!call.step.padding_mask) return {};
  return call.compute(x, [&](Program& program) {
    const Program::Value own = program.load(x);
    program.call(multiply, own, program.load(*call.step.padding_mask));
  });
}

Result<LayerInput> without_padding(LayerCall& call, const LayerInput& input, Index sequences) {
  if (!call.step.padding_mask) return input;
  const ArrayLayout shape(std::array<Index, 3>{sequences, input.x.rows() / sequences, 1});
  TILEWRIGHT_TRY(tilewright::detail::check_array("padding_mask", *call.step.padding_mask));
  if (!broadcasts(call.step.padding_mask->layout(), shape)) {
    return invalid_value("padding_mask has shape ", call.step.padding_mask->layout().shape_text(),
                         "; it must be ", shape.shape_text());
  }
  const AnyOutput own = call.take(input.x.rows(), input.x.columns());
  TILEWRIGHT_TRY(call.copy(input.x, own));
  TILEWRIGHT_TRY(call.normalize_in_place(own, input.norm));
  TILEWRIGHT_TRY(zero_padding(call, split_axis(own, 1, sequences)));
  return LayerInput{own};
}

/// What the two recurrent mixers share. Its arrays are [sequences, tokens, ...].
class Recurrence {
 public:
  const RecurrentState& state;
  const Index heads;
  const AnyOutput projected;  ///< The outputs of the projections, side by side.

  static Result<Recurrence> of(LayerCall& call, const RecurrentInputs& inputs,
                               const LayerInput& input) {
    const Index tokens = input.x.rows();
    const auto* const state = std::get_if<RecurrentState>(&call.state);
    const ArrayLayout scan = state != nullptr ? state->scan.layout() : ArrayLayout();
    if (scan.rank() != 4 || scan.empty() || tokens % scan.extent(3) != 0) {
      return invalid_value("a recurrent mixer needs states of [sequences, heads, rows, columns], ",
                           "whose sequences divide its ", tokens, " tokens");
    }
    TILEWRIGHT_TRY(tilewright::detail::check_vector("a_log", inputs.a_log, scan.extent(2)));
    TILEWRIGHT_TRY(tilewright::detail::check_vector("dt_bias", inputs.dt_bias, scan.extent(2)));
    const Result<LayerInput> masked = without_padding(call, input, scan.extent(3));
    TILEWRIGHT_TRY(masked.status());
    const Result<AnyOutput> outputs = call.project(*masked, inputs.projections);
    TILEWRIGHT_TRY(outputs.status());
    return Recurrence(call, inputs, *state, *outputs);
  }

  Index channels() const { return inputs_.conv_weight.rows(); }

  AnyOutput by_sequence(const AnyOutput& matrix) const {
    return split_axis(matrix, 1, state.scan.layout().extent(3));
  }

  AnyOutput take(Index columns, std::optional<DType> dtype = std::nullopt) const {
    return by_sequence(call_.take(tokens_, columns, dtype));
  }

  Status convolve(const AnyOutput& x) const {
    return call_.run([&] {
      return causal_conv1d({x, inputs_.conv_weight, inputs_.conv_bias, Activation::silu}, x,
                           state.convolution,
                           {.state = state.convolution, .context = call_.context});
    });
  }

  /// softplus(dt + dt_bias), in a form that cannot overflow.
  Program::Value step_size(Program& program, const AnyArray& dt) const {
    const Program::Value own = program.load(dt);
    const Program::Value x = program.call(add, own, program.load(inputs_.dt_bias));
    const Program::Value small = program.call(exp, program.call(negative, program.call(abs, x)));
    const Program::Value large = program.call(relu, x);
    return program.call(add, large, program.call(log1p, small));
  }

  Program::Value rate(Program& program) const {
    return program.call(negative, program.call(exp, program.load(inputs_.a_log)));
  }

  RecurrentOptions options() const { return {.state = state.scan, .context = call_.context}; }

 private:
  Recurrence(LayerCall& call, const RecurrentInputs& inputs, const RecurrentState& own,
             const AnyOutput& outputs)
      : state(own),
        heads(own.scan.layout().extent(2)),
        projected(by_sequence(outputs)),
        call_(call),
        inputs_(inputs),
        tokens_(outputs.rows()) {}

  LayerCall& call_;
  const RecurrentInputs& inputs_;
  Index tokens_;
};

/// Copies `from`, in which each of `groups` has its share of every part, to parts that are whole.
Status separate_parts(const LayerCall& call, const AnyOutput& from, Index groups,
                      std::initializer_list<Index> sizes, Columns& to) {
  Columns shares(split_axis(from, 0, groups));
  for (const Index size : sizes)
    TILEWRIGHT_TRY(call.copy(shares.take(size / groups), to.take(groups, size / groups)));
  return {};
}

Status refuse_sizes(Index outputs, Index channels, const AnyArray& state) {
  return invalid_value("the projections have ", outputs, " outputs and the convolution ", channels,
                       " channels; they do not fit states of ", state.layout().shape_text());
}

}  // namespace

Result<AnyOutput> mix(LayerCall& call, const GatedDeltaNet& mixer, const LayerInput& input,
                      Index width) {
  const Result<Recurrence> own = Recurrence::of(call, mixer.inputs, input);
  TILEWRIGHT_TRY(own.status());
  const AnyOutput& state = own->state.scan;
  const Index heads = own->heads;
  const Index key_heads = (own->channels() - width) / (2 * state.rows());
  const Index keys = key_heads * state.rows();
  if (key_heads < 1 || heads % key_heads != 0 || width != heads * state.columns() ||
      own->channels() != 2 * keys + width || own->projected.columns() != 2 * (keys + width + heads))
    return refuse_sizes(own->projected.columns(), own->channels(), state);

  AnyOutput all = own->projected;
  if (mixer.interleaved) {
    Columns from(all);
    all = own->take(all.columns());
    Columns to(all);
    TILEWRIGHT_TRY(separate_parts(call, from.take(2 * (keys + width)), key_heads,
                                  {keys, keys, width, width}, to));
    TILEWRIGHT_TRY(separate_parts(call, from.take(2 * heads), key_heads, {heads, heads}, to));
  }
  Columns parts(all);
  const AnyOutput query = parts.take(key_heads, state.rows());
  const AnyOutput key = parts.take(key_heads, state.rows());
  const AnyOutput value = parts.take(heads, state.columns());
  const AnyOutput gate = parts.take(width);
  const AnyOutput beta = own->take(heads, DType::f32);
  const AnyOutput g = own->take(heads, DType::f32);
  TILEWRIGHT_TRY(own->convolve(Columns(all).take(own->channels())));
  TILEWRIGHT_TRY(call.compute(
      beta, [&](Program& program) { program.call(sigmoid, program.load(parts.take(heads))); }));
  TILEWRIGHT_TRY(call.compute(g, [&](Program& program) {
    const Program::Value dt = own->step_size(program, parts.take(heads));
    program.call(multiply, dt, own->rate(program));
  }));

  const AnyOutput mixed = call.take(input.x.rows(), width);
  const AnyOutput out = split_axis(own->by_sequence(mixed), 0, heads);
  TILEWRIGHT_TRY(call.run([&] {
    return gated_delta_rule({query, key, value, g, beta, std::nullopt, true}, out, state,
                            own->options());
  }));
  TILEWRIGHT_TRY(call.normalize_in_place(out, mixer.norm));
  TILEWRIGHT_TRY(
      call.apply_gate(gate, Activation::silu, own->by_sequence(mixed), own->by_sequence(mixed)));
  return mixed;
}

Result<AnyOutput> mix(LayerCall& call, const Mamba2& mixer, const LayerInput& input, Index width) {
  const Result<Recurrence> own = Recurrence::of(call, mixer.inputs, input);
  TILEWRIGHT_TRY(own.status());
  const AnyOutput& state = own->state.scan;
  const Index heads = own->heads;
  const Index groups = (own->channels() - width) / (2 * state.columns());
  if (groups < 1 || width != heads * state.rows() ||
      own->channels() != width + 2 * groups * state.columns() ||
      own->projected.columns() != width + own->channels() + heads)
    return refuse_sizes(own->projected.columns(), own->channels(), state);
  if (mixer.norm_groups < 1 || width % mixer.norm_groups != 0 || mixer.norm.bias ||
      mixer.norm.zero_centred)
    return invalid_value("Mamba-2's norm must have a plain weight, and groups that divide ", width);

  const AnyOutput mixed = call.take(input.x.rows(), width);
  TILEWRIGHT_TRY(mixer.norm.check(mixed, mixed));
  Columns parts(own->projected);
  const AnyOutput gate = parts.take(width);
  const AnyOutput convolved = parts.take(own->channels());
  const AnyOutput dt = own->take(heads, DType::f32);
  const AnyOutput rates = call.take(1, heads, DType::f32);
  const AnyOutput a = rates.with_layout(rates.layout().without_axis(1));
  const AnyOutput scanned = own->take(width, DType::f32);
  TILEWRIGHT_TRY(own->convolve(convolved));
  TILEWRIGHT_TRY(zero_padding(call, convolved));
  TILEWRIGHT_TRY(
      call.compute(dt, [&](Program& program) { own->step_size(program, parts.take(heads)); }));
  TILEWRIGHT_TRY(call.compute(a, [&](Program& program) { own->rate(program); }));
  TILEWRIGHT_TRY(call.run([&] {
    Columns inputs(convolved);
    const AnyOutput x = inputs.take(heads, state.rows());
    const AnyOutput b = inputs.take(groups, state.columns());
    return ssd_scan({x, dt, a, b, inputs.take(groups, state.columns()), mixer.d},
                    split_axis(scanned, 0, heads), state, own->options());
  }));

  TILEWRIGHT_TRY(call.apply_gate(gate, Activation::silu, scanned, scanned));
  for (Index group = 0, size = width / mixer.norm_groups; group < mixer.norm_groups; ++group) {
    const auto part = [&](const auto& array) { return part_of(array, 0, {group * size, size}); };
    Norm norm = mixer.norm;
    if (norm.weight) norm.weight = part(*norm.weight);
    TILEWRIGHT_TRY(call.run([&] {
      return normalize(part(scanned), norm, part(own->by_sequence(mixed)), {}, call.context);
    }));
  }
  return mixed;
}

}  // namespace tilewright::ops::detail
