// The fused and the distributed operators of tilewright.aicore. Those that compute take the CPU
// function's arguments as a dict, and return their result and their run.

#include "aicore.hpp"
#include "attention.hpp"
#include "feed_forward.hpp"
#include "linear.hpp"
#include "module.hpp"
#include "tilewright/ops/aicore_dist.hpp"

namespace tilewright::python {
namespace {

namespace on_chip = ops::aicore;

/// A call's Settings, and the Run that it makes.
class ChipCall {
  Call call_;

 public:
  const on_chip::Settings settings;

  explicit ChipCall(const nb::dict& options)
      : settings(chip_settings(options, DType::f16, call_)) {}

  Status keep(Result<on_chip::Run> run) {
    if (run.ok()) run_ = std::move(*run);
    return run.status();
  }

  nb::tuple with_run(const nb::object& result) {
    return nb::make_tuple(result, chip_result(std::move(run_)));
  }

  nb::tuple simulate(const auto& problem) const {
    return chip_result(unwrap(without_gil([&] { return on_chip::simulate(problem, settings); })));
  }

 private:
  on_chip::Run run_;
};

nb::tuple chip_linear(const nb::dict& own, const nb::dict& options) {
  ChipCall chip(options);
  LinearArguments given(own["x"], own["w"], own["bias"], own["activation"], own["residual"],
                        own["activations"], own["epilogue"], own["out_scale"],
                        own["out_zero_point"], own["norm"], nb::none());
  return chip.with_run(
      given.output(own["x"], own["out"], own["out_dtype"]).fill([&](const AnyOutput& out) {
        return chip.keep(given.bytes ? on_chip::quantized_linear(*given.bytes, given.weights, out,
                                                                 given.options, chip.settings)
                                     : on_chip::linear(given.input, given.weights, out,
                                                       given.options, chip.settings));
      }));
}

nb::tuple chip_attention(const nb::dict& own, const nb::dict& options) {
  ChipCall chip(options);
  AttentionCall given(own["query"], own);
  const AnyArray keys = given.call.array(own["key"], "key");
  const AnyArray values = given.call.array(own["value"], "value");
  return chip.with_run(
      given.run(given.dense_shape(keys, values, own["enable_gqa"]), [&](const auto&... rest) {
        return chip.keep(on_chip::attention(given.query, keys, values, rest..., chip.settings));
      }));
}

nb::tuple chip_paged_attention(const Cache& cache, const nb::tuple& tables, const nb::dict& own,
                               const nb::dict& options) {
  ChipCall chip(options);
  AttentionCall given(own["query"], own);
  const attention::Paged sequences = pages_of(given.call, tables);
  const ops::KVCache& pool = cache.use();
  return chip.with_run(given.run(given.shape_with(pool.values.columns()), [&](const auto&... rest) {
    return chip.keep(
        on_chip::paged_attention(given.query, pool, sequences, rest..., chip.settings));
  }));
}

nb::tuple chip_ffn(const nb::dict& own, const nb::dict& options) {
  ChipCall chip(options);
  Call call;
  const nb::object gate = own["gate"];
  const AnyArray input = call.array(own["x"], "x");
  const ops::FfnLayers weights{
      call.weights(own["up"], "up"), call.weights(own["down"], "down"),
      gate.is_none() ? std::nullopt : std::optional(call.weights(gate, "gate"))};
  const ops::FfnOptions terms = ffn_options(call, own, gate.is_none() ? 1 : 2);
  return chip.with_run(
      output_for(own["x"], input, weights.down.layout(), own).fill([&](const AnyOutput& out) {
        return chip.keep(on_chip::ffn(input, weights, out, terms, chip.settings));
      }));
}

/// One call of `moe`, or one rank's.
struct ChipMoe {
  Call call;
  MoeArguments experts;
  on_chip::Rank::Moe own;

  explicit ChipMoe(const nb::dict& given)
      : experts(given["gate_up"], given["down"], given["up"]),
        own{experts.weights(), call.index_matrix(given["topk_ids"], "topk_ids"),
            call.array(given["topk_weights"], "topk_weights"), ffn_options(call, given, 2)} {}
};

nb::tuple chip_moe(const nb::dict& given, const nb::dict& options) {
  ChipCall chip(options);
  ChipMoe moe(given);
  const AnyArray input = moe.call.array(given["x"], "x");
  const on_chip::Rank::Moe& own = moe.own;
  check(own.weights.down.check("down"));
  return chip.with_run(output_for(given["x"], input, own.weights.down[0].layout(), given)
                           .fill([&](const AnyOutput& out) {
                             return chip.keep(on_chip::moe(input, own.weights, own.topk_ids,
                                                           own.topk_weights, out, own.options,
                                                           chip.settings));
                           }));
}

/// One rank's arguments. It must not be moved.
struct ChipRank {
  Call call;
  std::optional<ChipMoe> moe;
  std::vector<ops::LinearWeights> weights;
  on_chip::Rank rank;

  explicit ChipRank(const nb::dict& given) {
    rank.x = call.array(given["x"], "x", Access::read, Kinds::floats_or_bytes);
    if (given.contains("gate_up")) {
      rank.moe = moe.emplace(given).own;
      return;
    }
    for (const nb::handle own : given["w"]) {
      weights.push_back(nb::isinstance<ops::Weights>(own)
                            ? call.weights(own, "w")
                            : AnyArray(call.array(own, "w", Access::read, Kinds::floats_or_bytes)));
    }
    rank.w = weights;
    if (given.contains("counts")) rank.counts = call.index_vector(given["counts"], "counts");
    rank.bias = call.optional_array(given["bias"], "bias");
    rank.activation = activation_of(given["activation"]);
    rank.residual = call.optional_array(given["residual"], "residual");
    rank.epilogue = call.program(given["epilogue"], 1);
  }
};

nb::tuple chip_distributed(nb::handle name, const nb::list& given, const nb::dict& options) {
  ChipCall chip(options);
  const on_chip::Collective collective =
      unwrap(on_chip::parse_collective(string_argument(name, "operator")));
  std::deque<ChipRank> owners;
  std::vector<on_chip::Rank> ranks;
  for (const nb::handle own : given)
    ranks.push_back(owners.emplace_back(nb::borrow<nb::dict>(own)).rank);
  const std::vector<ArrayLayout> shapes = unwrap(on_chip::distributed_shapes(collective, ranks));
  std::deque<Output> outputs;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    const DType dtype = is_element(ranks[i].x.dtype()) ? ranks[i].x.dtype() : DType::f32;
    ranks[i].out =
        outputs
            .emplace_back(given[i]["x"], dtype, shapes[i], given[i]["out"], given[i]["out_dtype"])
            .view();
  }
  check(chip.keep(
      without_gil([&] { return on_chip::distributed(collective, ranks, chip.settings); })));
  nb::list results;
  for (Output& output : outputs) results.append(std::move(output).result());
  return chip.with_run(results);
}

Index size_in(const nb::dict& sizes, const char* name) {
  return integer_argument(sizes[name], name);
}

on_chip::Routing routing_in(const nb::dict& sizes) {
  return {size_in(sizes, "experts"), size_in(sizes, "top_k")};
}

nb::tuple simulate_attention(const nb::dict& sizes, const nb::tuple& types,
                             const nb::dict& options) {
  return ChipCall(options).simulate(attention_problem(sizes, types));
}

nb::tuple simulate_ffn(const nb::dict& sizes, const nb::tuple& types, const nb::dict& options) {
  return ChipCall(options).simulate(on_chip::FfnProblem{
      size_in(sizes, "tokens"), size_in(sizes, "hidden"), size_in(sizes, "intermediate"),
      flag_argument(sizes["gated"], "gated"),
      sizes.contains("experts") ? std::optional(routing_in(sizes)) : std::nullopt,
      chip_types(types)});
}

on_chip::DistributedProblem distributed_problem(const nb::dict& sizes, const nb::tuple& types) {
  return {unwrap(on_chip::parse_collective(string_argument(sizes["operator"], "operator"))),
          {size_in(sizes, "m"), size_in(sizes, "n"), size_in(sizes, "k")},
          size_in(sizes, "ranks"),
          routing_in(sizes),
          chip_types(types)};
}

nb::tuple simulate_distributed(const nb::dict& sizes, const nb::tuple& types,
                               const nb::dict& options) {
  return ChipCall(options).simulate(distributed_problem(sizes, types));
}

nb::tuple tune_distributed(const nb::dict& sizes, const nb::tuple& types, const nb::dict& options,
                           nb::handle seconds, nb::handle progress) {
  const ChipCall chip(options);
  const on_chip::DistributedProblem problem = distributed_problem(sizes, types);
  const double limit = number_argument(seconds, "seconds");
  auto tuned = unwrap(without_gil(
      [&] { return on_chip::tune(problem, chip.settings, limit, progress_reporter(progress)); }));
  return nb::make_tuple(chip_result(std::move(tuned.best)), tuned.untuned_microseconds,
                        tuned.finished);
}

}  // namespace

on_chip::AttentionProblem attention_problem(const nb::dict& sizes, const nb::tuple& types) {
  const Index heads = size_in(sizes, "heads");
  const Index head_size = size_in(sizes, "head_dim");
  return {size_in(sizes, "batch"),
          heads,
          size_in(sizes, "q_len"),
          size_in(sizes, "kv_len"),
          head_size,
          optional_integer(sizes["kv_heads"], "kv_heads").value_or(heads),
          optional_integer(sizes["value_dim"], "value_dim").value_or(head_size),
          flag_argument(sizes["causal"], "causal"),
          optional_integer(sizes["block_size"], "block_size"),
          chip_types(types)};
}

void bind_aicore_operators(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("_chip_linear", &chip_linear);
  module.def("_chip_attention", &chip_attention);
  module.def("_chip_paged_attention", &chip_paged_attention);
  module.def("_chip_ffn", &chip_ffn);
  module.def("_chip_moe", &chip_moe);
  module.def("_chip_distributed", &chip_distributed);
  module.def("_chip_simulate_attention", &simulate_attention);
  module.def("_chip_simulate_ffn", &simulate_ffn);
  module.def("_chip_simulate_distributed", &simulate_distributed);
  module.def("_chip_tune_distributed", &tune_distributed, any, any, any, any, any);
}

}  // namespace tilewright::python
