// The FFN and the MoE on a chip. Each is one kernel of grouped products. The intermediate passes
// through L2, behind a barrier, so that all cores can share both layers however few the tokens are.

#include "../products/experts.hpp"
#include "../products/program_builder.hpp"
#include "../products/weight_view.hpp"
#include "network.hpp"

namespace tilewright::ops::aicore {
namespace detail {

Network Network::of(const MoeWeights& weights, const FfnOptions& options,
                    const Settings& settings) {
  const ops::detail::MoeCall call(weights, options);
  require_ok(call.status());
  epilogue::Program bias;
  if (const auto& own = options.down_bias)
    ops::detail::ProgramBuilder(bias).add_array("down_bias",
                                                own->with_layout(own->layout().with_axis(1)));
  Network network{{},
                  {},
                  {},
                  formula_of(call.gate()),
                  formula_of(bias),
                  formula_of(call.last()),
                  options.norm ? &*options.norm : nullptr,
                  options.activations};
  for (Index expert = 0; expert < weights.gate_up.count(); ++expert) {
    const FeedForwardWeights own = call(expert);
    network.first.push_back(chip_weights(*own.gate, settings));
    network.second.push_back(chip_weights(own.up, settings));
    network.down.push_back(chip_weights(own.down, settings));
  }
  return network;
}

Network Network::placeholder(Placeholders& arrays, const FfnProblem& problem,
                             const Settings& settings) {
  const auto& [tokens, hidden, inner, gated, routing, types] = problem;
  const Index experts = routing.value_or(Routing{}).experts;
  require_sizes({{"tokens", tokens}, {"hidden", hidden}, {"intermediate", inner}});
  require_ok(tilewright::detail::check_expert_count("the MoE", experts));
  require_ok(
      tilewright::detail::check_type("dtype", types.dtype, tilewright::detail::Kinds::floats));
  Network network{.activation = gated ? *Formula::of(silu(acc) * acc2) : *Formula::of(silu(acc)),
                  .activations = types.activations};
  for (Index expert = 0; expert < experts; ++expert) {
    network.first.push_back(arrays.weights(types, inner, hidden, settings));
    if (gated) network.second.push_back(arrays.weights(types, inner, hidden, settings));
    network.down.push_back(arrays.weights(types, hidden, inner, settings));
  }
  return network;
}

SortedRoutes::SortedRoutes(const Matrix<const Index>& ids, const AnyArray& own_weights,
                           Index experts)
    : rows(ids, experts), choices(ids.columns()), weights(own_weights) {
  require_ok(tilewright::detail::check_expert_ids(ids, experts));
  for (Index expert = 0; expert < experts; ++expert)
    size += counts.emplace_back(rows.count(expert));
}

SortedRoutes SortedRoutes::even(Placeholders& arrays, Index tokens, Routing routing, Index first) {
  const auto [experts, top_k] = routing;
  require(top_k >= 1 && top_k <= experts, "top_k is ", top_k, "; it must be from 1 to the ",
          experts, " experts");
  require_sizes({{"the number of routes", tokens * top_k}});
  std::vector<Index> ids;
  for (Index route = 0; route < tokens * top_k; ++route) ids.push_back((first + route) % experts);
  return {row_major(ids.data(), tokens, top_k),
          arrays.array("topk_weights", DType::f32, {tokens, top_k}), experts};
}

AnyOutput SortedRoutes::allocate_results(Kernel& kernel, DType dtype, Index columns,
                                         Index card) const {
  const AnyOutput results =
      kernel.arrays().allocate("the experts' results", dtype, size + 1, columns, card);
  kernel.on_vector_core(card, 0, [&](model::Worker& worker) {
    for (const Range part : worker.steps({0, columns}, 4096))
      worker.store(view(results).rows({size, 1}).columns(part), 0);
  });
  return results;
}

void SortedRoutes::combine(Kernel& kernel, const AnyArray& results, const AnyOutput& out,
                           const Formula& last, Index card) const {
  const Index height = view(out).height();
  std::vector<Index> row_of(static_cast<std::size_t>(choices * height), size);
  for (Index row = 0; row < size; ++row)
    nth(row_of, rows[row].choice * height + rows[row].token) = row;
  const schedule::DataParallel<> whole;
  const auto body = [&](model::Worker& worker, const Item& item) {
    const Tile sums = worker.tile(item.rows.size, item.columns.size, 0);
    for (const Range choice : worker.steps({0, choices}, 1)) {
      const IndexList own =
          IndexList(row_of).part({choice.begin * height + item.rows.begin, item.rows.size});
      const Tile weight = worker.load(view(weights).rows(item.rows).columns(choice));
      if (size < choices * height) {  // A route that names no expert may have any weight, even NaN.
        std::vector<f32> is_used;
        for (Index i = 0; i < own.size; ++i) is_used.push_back(own[i] < size ? 1 : 0);
        worker.assign(weight, where(worker.constants(std::move(is_used)), weight, 0));
      }
      worker.assign(sums, sums + worker.gather(view(results).columns(item.columns), own) * weight);
    }
    worker.store_through(view(out).rows(item.rows).columns(item.columns), sums, sums, last);
  };
  kernel.launch(schedule::detail::AnySchedule(whole),
                {.rows = {height, 8}, .columns = {out.columns(), 1024}}, body, card);
}

}  // namespace detail

namespace {

using detail::Kernel;
using detail::Network;
using detail::SortedRoutes;
namespace blocks = tilewright::aicore::detail;

/// Adds one layer of every expert. x's `chosen` rows are in the experts' order.
void add_layer(Kernel& kernel, const Settings& settings, const Network& network, bool is_down,
               const AnyArray& x, std::optional<std::span<const Index>> chosen,
               std::span<const Index> counts, const AnyOutput& out,
               const blocks::Formula& formula) {
  std::vector<blocks::Group> groups;
  std::optional<blocks::Rounding> rounding;
  for (Index row = 0; const Index count : counts) {
    const Index expert = std::ssize(groups);
    const Range rows{std::exchange(row, row + count), count};
    const auto& group = groups.emplace_back(blocks::Group{
        rows,
        {rows},
        &detail::nth(is_down ? network.down : network.first, expert),
        is_down || network.second.empty() ? nullptr : &detail::nth(network.second, expert),
        expert});
    for (const auto* const weights : {group.weights, group.second}) {
      if (weights == nullptr) continue;
      const auto own =
          detail::value_of(blocks::rounding_for(*weights, network.activations, kernel.options()));
      rounding = rounding.value_or(own) == own ? own : blocks::Rounding::none;
    }
  }
  const blocks::Activations rows = blocks::prepare_activations(
      kernel, is_down ? "the rounded intermediate" : "the prepared rows of x", x, chosen,
      is_down ? nullptr : network.norm, rounding.value_or(blocks::Rounding::none));
  if (rows.values.data() != x.data()) kernel.barrier();
  blocks::GroupedProducts{kernel, rows, out, formula, 0, detail::swizzle_of(settings)}.add(groups);
}

/// Without `routes`, the network is an FFN.
Result<Run> run_network(const Network& network, const AnyArray& x, const SortedRoutes* routes,
                        const AnyOutput& out, const Settings& settings) {
  return detail::run_kernel(settings, 1, [&](Kernel& kernel, Run& /*run*/) {
    const std::string_view schedule = settings.choice.schedule;
    detail::require(schedule == "auto" || schedule == "data_parallel", "schedule is '", schedule,
                    "'; for an FFN or a MoE on a chip it must be auto or data_parallel");
    kernel.arrays().declare("x", x);
    kernel.arrays().declare("out", out);
    const Index rows = routes != nullptr ? routes->size : view(x).height();
    const std::span counts =
        routes != nullptr ? std::span<const Index>(routes->counts) : std::span(&rows, 1);
    const AnyOutput inner =
        kernel.arrays().allocate("the intermediate", x.dtype(), rows, network.first[0].n());
    add_layer(kernel, settings, network, false, x,
              routes != nullptr ? std::optional(routes->tokens()) : std::nullopt, counts, inner,
              network.activation);
    kernel.barrier();
    if (routes == nullptr)
      return add_layer(kernel, settings, network, true, inner, {}, counts, out, network.last);

    const AnyOutput results = routes->allocate_results(kernel, DType::f32, out.columns(), 0);
    add_layer(kernel, settings, network, true, inner, {}, counts, results, network.after_down);
    kernel.barrier();
    routes->combine(kernel, results, out, network.last, 0);
  });
}

}  // namespace

Result<Run> ffn(const AnyArray& x, const FfnLayers& weights, const AnyOutput& out,
                const FfnOptions& options, const Settings& settings) {
  return tilewright::detail::catching_refusal([&] {
    detail::check_as_on_cpu([&] { return ops::ffn(x, weights, out, options); });
    const auto converted = [&](const LinearWeights& own) {
      return std::vector{detail::chip_weights(ops::detail::view_of(own), settings)};
    };
    const ops::detail::FfnPrograms programs(weights, options);
    const Network network{converted(weights.gate.value_or(weights.up)),
                          weights.gate ? converted(weights.up) : std::vector<detail::ChipWeights>(),
                          converted(weights.down),
                          detail::formula_of(programs.gate),
                          {},
                          detail::formula_of(programs.last),
                          options.norm ? &*options.norm : nullptr,
                          options.activations};
    return run_network(network, x, nullptr, out, settings);
  });
}

Result<Run> moe(const AnyArray& x, const MoeWeights& weights, const Matrix<const Index>& topk_ids,
                const AnyArray& topk_weights, const AnyOutput& out, const FfnOptions& options,
                const Settings& settings) {
  return tilewright::detail::catching_refusal([&] {
    detail::check_as_on_cpu(
        [&] { return ops::moe(x, weights, topk_ids, topk_weights, out, options); });
    const SortedRoutes routes(topk_ids, topk_weights, weights.gate_up.count());
    return run_network(Network::of(weights, options, settings), x, &routes, out, settings);
  });
}

Result<Run> simulate(const FfnProblem& problem, const Settings& settings) {
  return tilewright::detail::catching_refusal([&] {
    detail::Placeholders arrays;
    std::optional<SortedRoutes> routes;
    const Network network = Network::placeholder(arrays, problem, settings);
    if (problem.routing) routes = SortedRoutes::even(arrays, problem.tokens, *problem.routing);
    return run_network(
        network, arrays.array("x", problem.types.dtype, {problem.tokens, problem.hidden}),
        routes ? &*routes : nullptr,
        arrays.array("out", detail::result_type(problem.types), {problem.tokens, problem.hidden}),
        detail::without_arithmetic(settings));
  });
}

}  // namespace tilewright::ops::aicore
