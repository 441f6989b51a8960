#include "tilewright/ops/recurrent.hpp"

#include "../launching.hpp"
#include "../products/program_builder.hpp"
#include "../rows/row_work.hpp"
#include "tilewright/recurrent/convolution.hpp"
#include "tilewright/recurrent/scan.hpp"

namespace tilewright::ops {
namespace {

using recurrent::detail::Scan;
using recurrent::detail::Sequences;
using tilewright::detail::check_array;
using tilewright::detail::check_output;
using tilewright::detail::check_shaped;
using tilewright::detail::NamedInput;

/// Checks an array whose axis `token_axis` counts tokens, and returns its sequences.
Result<Sequences> sequences_of(std::string_view name, const AnyArray& array, int token_axis,
                               std::string_view shape, const RecurrentOptions& options) {
  TILEWRIGHT_TRY(check_array(name, array));
  const ArrayLayout& layout = array.layout();
  if (layout.rank() <= token_axis || layout.rank() > token_axis + 2) {
    return invalid_value(name, " has shape ", layout.shape_text(), "; it must be [batch, tokens, ",
                         shape, "], or that without the batch");
  }
  return Sequences{layout.extent(token_axis + 1), layout.extent(token_axis), options.cu_seqlens,
                   options.state_indices};
}

/// Checks the arrays of a scan that have heads, and returns its sequences.
Result<Sequences> check_heads(const NamedInput& queries, const NamedInput& keys,
                              const NamedInput& values, const RecurrentOptions& options) {
  Result<Sequences> sequences = sequences_of(values.name, *values.array, 2, "heads, size", options);
  TILEWRIGHT_TRY(sequences.status());
  TILEWRIGHT_TRY(check_array(keys.name, *keys.array));
  const ArrayLayout& own = keys.array->layout();
  const ArrayLayout& served = values.array->layout();
  if (own.rank() != served.rank() || own.extent(2) != served.extent(2) ||
      own.extent(3) != served.extent(3) ||
      (own.extent(1) == 0 ? served.extent(1) != 0 : served.extent(1) % own.extent(1) != 0)) {
    return invalid_value(keys.name, " has shape ", own.shape_text(), " and ", values.name,
                         " has shape ", served.shape_text(),
                         "; they must have the same batch and tokens, and ", keys.name,
                         "'s heads must divide ", values.name, "'s");
  }
  TILEWRIGHT_TRY(check_shaped(queries.name, *queries.array, own));
  TILEWRIGHT_TRY(tilewright::detail::check_head_size(keys.name, *keys.array));
  TILEWRIGHT_TRY(tilewright::detail::check_head_size(values.name, *values.array));
  return sequences;
}

Result<Sequences> check_inputs(const DeltaRuleInputs& in, const RecurrentOptions& options) {
  Result<Sequences> sequences = check_heads({"q", in.q}, {"k", in.k}, {"v", in.v}, options);
  TILEWRIGHT_TRY(sequences.status());
  TILEWRIGHT_TRY(check_shaped("g", in.g, in.v.layout().without_axis(0)));
  TILEWRIGHT_TRY(check_shaped("beta", in.beta, in.g.layout()));
  if (in.scale && !std::isfinite(*in.scale))
    return invalid_value("scale is ", std::to_string(*in.scale), "; it must be finite");
  return sequences;
}

Result<Sequences> check_inputs(const SsdInputs& in, const RecurrentOptions& options) {
  Result<Sequences> sequences = check_heads({"c", in.c}, {"b", in.b}, {"x", in.x}, options);
  TILEWRIGHT_TRY(sequences.status());
  TILEWRIGHT_TRY(check_shaped("dt", in.dt, in.x.layout().without_axis(0)));
  TILEWRIGHT_TRY(tilewright::detail::check_vector("a", in.a, in.x.rows()));
  if (in.d) {
    TILEWRIGHT_TRY(in.d->layout().rank() == 2
                       ? tilewright::detail::check_matrix("d", *in.d, in.x.rows(), in.x.columns())
                       : tilewright::detail::check_vector("d", *in.d, in.x.rows()));
  }
  return sequences;
}

Result<Sequences> check_inputs(const ConvolutionInputs& in, const RecurrentOptions& options) {
  Result<Sequences> sequences = sequences_of("x", in.x, 1, "channels", options);
  TILEWRIGHT_TRY(sequences.status());
  TILEWRIGHT_TRY(check_array("weight", in.weight));
  if (in.weight.layout().rank() != 2 || in.weight.rows() != in.x.columns() ||
      in.weight.columns() == 0) {
    return invalid_value("weight has shape ", in.weight.layout().shape_text(), "; it must be [",
                         in.x.columns(), ", taps], for x is [batch, tokens, channels]");
  }
  if (in.bias) TILEWRIGHT_TRY(tilewright::detail::check_vector("bias", *in.bias, in.x.columns()));
  return sequences;
}

ArrayLayout states_for(const DeltaRuleInputs& in, Index sequences,
                       const RecurrentOptions& /*options*/) {
  return ArrayLayout(std::array{sequences, in.v.rows(), in.k.columns(), in.v.columns()});
}

ArrayLayout states_for(const SsdInputs& in, Index sequences, const RecurrentOptions& /*options*/) {
  return ArrayLayout(std::array{sequences, in.x.rows(), in.x.columns(), in.b.columns()});
}

ArrayLayout states_for(const ConvolutionInputs& in, Index sequences,
                       const RecurrentOptions& options) {
  const Index earlier =
      std::max(in.weight.columns() - 1, options.state ? options.state->columns() : 0);
  return ArrayLayout(std::array{sequences, in.x.columns(), earlier});
}

Result<ArrayLayout> checked_state_shape(const auto& inputs, const RecurrentOptions& options) {
  const Result<Sequences> sequences = check_inputs(inputs, options);
  TILEWRIGHT_TRY(sequences.status());
  return states_for(inputs, sequences->count(), options);
}

/// What a call reads and writes.
struct RecurrentArrays {
  const AnyOutput& out;
  const AnyOutput& state_out;
  const RecurrentOptions& options;
  std::initializer_list<NamedInput> inputs;  ///< The first has the shape of `out`.

  Status check(const ArrayLayout& states) const {
    ArrayLayout given = states;
    if (const int axis = states.rank() - 1; options.state_indices) {
      if (!options.state || std::ssize(*options.state_indices) != states.extent(axis))
        return invalid_value("state_indices needs a state, and one index for each of the ",
                             states.extent(axis), " sequences");
      given.set(axis, options.state->layout().extent(axis), 0);
    }
    if (options.state) TILEWRIGHT_TRY(check_shaped("state", *options.state, given));
    TILEWRIGHT_TRY(check_shaped("state_out", state_out, states));
    TILEWRIGHT_TRY(check_shaped("out", out, inputs.begin()->array->layout()));
    TILEWRIGHT_TRY(check_output("out", out, inputs));
    TILEWRIGHT_TRY(check_output("out", out, {{"state", options.state}, {"state_out", state_out}}));
    for (const NamedInput& input : inputs)
      TILEWRIGHT_TRY(check_output("state_out", state_out, {{input.name, input.array}}));
    return check_output("state_out", state_out, {{"state", options.state, !options.state_indices}});
  }

  GraphArrays operator()() const {
    GraphArrays all;
    for (const NamedInput& input : inputs) all.read(input.array);
    return all.read(options.state, options.cu_seqlens, options.state_indices).write(out, state_out);
  }
};

/// Checks all of a call's arguments, and returns its sequences.
Result<Sequences> check_call(const auto& inputs, const RecurrentArrays& arrays) {
  Result<Sequences> sequences = check_inputs(inputs, arrays.options);
  TILEWRIGHT_TRY(sequences.status());
  TILEWRIGHT_TRY(arrays.check(states_for(inputs, sequences->count(), arrays.options)));
  return sequences;
}

/// Runs or records a body whose items all need no more memory than the first.
Status launch_sequences(const auto& call, const auto& body, const RecurrentArrays& arrays,
                        const ProgramKind& kind) {
  const Sequences& sequences = call.sequences;
  if (sequences.cu_seqlens) {
    TILEWRIGHT_TRY(detail::check_indices([&] { return GraphArrays().read(sequences.cu_seqlens); },
                                         [sequences] { return sequences.check_lengths(); }));
  }
  if (const auto& indices = sequences.state_indices) {
    const ArrayLayout& pool = call.state->layout();
    TILEWRIGHT_TRY(detail::check_indices([&] { return GraphArrays().read(indices); },
                                         [own = *indices, count = pool.extent(pool.rank() - 1)] {
                                           return detail::check_row_numbers("state_indices", own,
                                                                            count);
                                         }));
  }
  const Tiling tiling = call.tiling();
  if (tiling.grid(1).blocks() == 0) return {};
  const Context& context = arrays.options.context;
  const Result<int> threads = context.resolved_threads();
  TILEWRIGHT_TRY(threads.status());
  static constexpr std::array<Index, 1> first{};
  return detail::launch_or_record(
      arrays, schedule::DataParallel<Swizzle<1>>{}, tiling, body,
      {.context = context,
       .workers = tilewright::detail::useful_workers(call.cycles(), *threads),
       .kind = kind,
       .samples = first,
       .deals_ranges = true});
}

Status launch_scan(std::string_view name, const Scan& scan, const RecurrentArrays& arrays) {
  const auto body = [scan]<class Worker>(Worker& worker, const Item& item) {
    recurrent::detail::ScanBlock<Worker>(scan, worker, item).run();
  };
  return launch_sequences(scan, body, arrays,
                          {name,
                           {scan.sequences.tokens, scan.v.columns(), scan.k.columns()},
                           scan.sequences.batch * scan.heads(),
                           name_of(scan.q.dtype()),
                           name_of(scan.state_out.dtype())});
}

/// Views an array of [batch, tokens, heads] as [batch, heads, tokens, 1].
AnyArray column_for_each_head(const AnyArray& array) {
  return tilewright::detail::swap_heads(array.with_layout(array.layout().with_axis(0)));
}

std::optional<AnyArray> transposed_if_given(const std::optional<AnyArray>& array) {
  return array ? std::optional(array->transposed()) : std::nullopt;
}

}  // namespace

Result<ArrayLayout> state_shape(const DeltaRuleInputs& inputs, const RecurrentOptions& options) {
  return checked_state_shape(inputs, options);
}

Result<ArrayLayout> state_shape(const SsdInputs& inputs, const RecurrentOptions& options) {
  return checked_state_shape(inputs, options);
}

Result<ArrayLayout> state_shape(const ConvolutionInputs& inputs, const RecurrentOptions& options) {
  return checked_state_shape(inputs, options);
}

Status gated_delta_rule(const DeltaRuleInputs& in, const AnyOutput& out, const AnyOutput& state_out,
                        const RecurrentOptions& options) {
  using tilewright::detail::swap_heads;
  const RecurrentArrays arrays{
      out,
      state_out,
      options,
      {{"v", in.v, true}, {"q", in.q}, {"k", in.k}, {"g", in.g}, {"beta", in.beta}}};
  const Result<Sequences> sequences = check_call(in, arrays);
  TILEWRIGHT_TRY(sequences.status());
  const auto size = static_cast<f32>(std::max<Index>(in.k.columns(), 1));
  return launch_scan("gated_delta_rule",
                     {.sequences = *sequences,
                      .q = swap_heads(in.q),
                      .k = swap_heads(in.k),
                      .v = swap_heads(in.v),
                      .out = swap_heads(out),
                      .gate = column_for_each_head(in.g),
                      .strength = column_for_each_head(in.beta),
                      .state = options.state,
                      .state_out = state_out,
                      .scale = in.scale.value_or(1 / std::sqrt(size)),
                      .corrects = true,
                      .normalizes = in.qk_l2norm},
                     arrays);
}

Status ssd_scan(const SsdInputs& in, const AnyOutput& out, const AnyOutput& state_out,
                const RecurrentOptions& options) {
  using tilewright::detail::swap_heads;
  const RecurrentArrays arrays{
      out,
      state_out,
      options,
      {{"x", in.x, true}, {"dt", in.dt}, {"a", in.a}, {"b", in.b}, {"c", in.c}, {"d", in.d}}};
  const Result<Sequences> sequences = check_call(in, arrays);
  TILEWRIGHT_TRY(sequences.status());
  return launch_scan("ssd_scan",
                     {.sequences = *sequences,
                      .q = swap_heads(in.c),
                      .k = swap_heads(in.b),
                      .v = swap_heads(in.x),
                      .out = swap_heads(out),
                      .gate = column_for_each_head(in.dt),
                      .strength = column_for_each_head(in.dt),
                      .rate = in.a.transposed(),
                      .skip = in.d && in.d->layout().rank() == 1 ? in.d->transposed() : in.d,
                      .state = transposed_if_given(options.state),
                      .state_out = state_out.transposed()},
                     arrays);
}

Status causal_conv1d(const ConvolutionInputs& in, const AnyOutput& out, const AnyOutput& state_out,
                     const RecurrentOptions& options) {
  const RecurrentArrays arrays{
      out, state_out, options, {{"x", in.x, true}, {"weight", in.weight}, {"bias", in.bias}}};
  const Result<Sequences> sequences = check_call(in, arrays);
  TILEWRIGHT_TRY(sequences.status());
  recurrent::detail::Convolution<epilogue::Program> call{*sequences,
                                                         in.x,
                                                         out,
                                                         in.weight.transposed(),
                                                         in.bias,
                                                         transposed_if_given(options.state),
                                                         state_out.transposed(),
                                                         {}};
  detail::ProgramBuilder(call.activation).activate(in.activation);
  TILEWRIGHT_TRY(call.activation.status());
  return launch_sequences(call, call, arrays,
                          {"causal_conv1d",
                           {sequences->tokens, in.x.columns(), in.weight.columns()},
                           sequences->batch,
                           name_of(in.x.dtype()),
                           name_of(in.weight.dtype())});
}

}  // namespace tilewright::ops
