#pragma once

#include "tilewright/ffn/block.hpp"

namespace tilewright {

/// out = epilogue(down(gate(gate's product, up's product))), in one launch. The intermediate exists
/// only a tile at a time, so the workspace does not grow with the tokens.
///
/// `x` is [..., input size], perhaps `with_prologue`. `gate` is an epilogue in which `acc` is the
/// gate's product and `acc2` is up's; without gate weights, `acc` is up's. Its arrays have one row.
/// By default it is SiLU. The intermediate is f32, or bf16 if x and the weights are and the target
/// has an atom for that.
///
/// B is the type of all the weights: an Element or Quantized; or void, for any mixture. The parts
/// are a Gemm's. The pipeline serves the three products, and the schedule deals out the down
/// product's blocks. An Ffn has no changing state.
template <class B, class Parts = detail::Composition<>>
class Ffn {
  static_assert(detail::FeedForwardType<B>, "Ffn<B> takes f32, f16, bf16, Quantized or void.");
  using Identity = epilogue::Accumulator<0>;
  using Call = detail::FeedForwardCall<B, Parts>;

 public:
  template <class Part>
  using with = Ffn<B, typename Parts::template With<std::remove_cvref_t<Part>>::Type>;

  Ffn() = default;
  explicit Ffn(const FeedForwardSettings& options) : options_(options) {}

  /// Computes the network into `out`. On an error, nothing has been written.
  template <class Gate = detail::DefaultGate, Epilogue E = Identity>
  Status run(const auto& x, const FeedForwardWeights& weights, const AnyOutput& out,
             const Gate& gate = {}, const E& epilogue = {}) const {
    return process(x, weights, out, gate, epilogue, true).status();
  }

  /// Adds to `graph` what `run` would do. The graph keeps copies of the gate, the epilogue and a
  /// Norm, and borrows the arrays and weights. The epilogue must not reduce.
  template <class Gate = detail::DefaultGate, Epilogue E = Identity>
  Status record(Graph& graph, const auto& x, const FeedForwardWeights& weights,
                const AnyOutput& out, const Gate& gate = {}, const E& epilogue = {}) const {
    return process(x, weights, out, gate, epilogue, false, &graph).status();
  }

  /// The bytes of scratch memory that `run` would use.
  template <class Gate = detail::DefaultGate, Epilogue E = Identity>
  Result<Index> workspace_size(const auto& x, const FeedForwardWeights& weights,
                               const AnyOutput& out, const Gate& gate = {},
                               const E& epilogue = {}) const {
    return process(x, weights, out, gate, epilogue, false);
  }

  /// Returns the error with which `run` would refuse these arguments, if any.
  template <class Gate = detail::DefaultGate, Epilogue E = Identity>
  Status can_implement(const auto& x, const FeedForwardWeights& weights, const AnyOutput& out,
                       const Gate& gate = {}, const E& epilogue = {}) const {
    return process(x, weights, out, gate, epilogue, false).status();
  }

 private:
  /// Splits a block at every step, so that the pieces are added in the order one worker would use.
  using EveryStep = schedule::SplitK<AnySwizzle, std::numeric_limits<Index>::max()>;

  Result<Index> process(const auto& x, const FeedForwardWeights& weights, const AnyOutput& out,
                        const auto& gate, const auto& epilogue, bool runs,
                        Graph* graph = nullptr) const {
    using detail::kept_by;
    using Erased = detail::AnyEpilogue<typename Parts::TargetList>;
    const auto only = [&own = kept_by(graph, weights)](Index /*expert*/) { return own; };
    return detail::with_gate(gate, weights.gate.has_value(), [&](const auto& own) {
      return process({detail::without_prologue(x), detail::prologue_of(x), 1, kept_by(graph, only),
                      out, Erased(kept_by(graph, own)), Erased(kept_by(graph, epilogue)), options_},
                     runs, graph);
    });
  }

  Result<Index> process(const typename Call::Arguments& given, bool runs, Graph* graph) const {
    GraphArrays arrays;
    const auto& arguments = graph != nullptr ? given.recorded(*graph, arrays) : given;
    Call call(arguments);
    TILEWRIGHT_TRY(call.check());
    LaunchOptions options = call.launch_options("ffn", call.tokens());
    const Result<detail::FusedPlan> settled =
        detail::with_schedules(schedule_, [&](detail::Schedules schedules) {
          return detail::FusedPlan::of(
              options_.choice, options, call.isa(), formats::unit_depth,
              call.cycles(call.tokens()) * detail::real(call.size().inner_size), schedules);
        });
    TILEWRIGHT_TRY(settled.status());
    options.workers = settled->workers;
    options.schedule = settled->schedule;
    options.source = settled->source;
    // Two or four workers should get equal numbers of steps. A small network has fewer, as each
    // costs a microsecond or two, which matters for one token.
    const Index step_multiple = call.size().inner_size < 2048 ? 2 : 4;
    call.choose_tiles(*settled, call.tokens(), step_multiple);
    const bool by_steps =
        options_.context.resolved_batch_invariant() && splits_by_steps(call, *settled);

    const auto body = [&own = detail::kept_by(graph, call)](auto& worker, const Item& item) {
      const Tile sums = worker.state(item.rows.size, own.size().output_size);
      own.compute(worker, item, own.stage(worker, item, std::nullopt), sums, item.continues);
      const auto add_up = [&](const Tile& into, const Tile& from) {
        worker.assign(into, into + from);
      };
      if (!worker.combine(sums, add_up)) return;
      worker.store(view(own.given().out).rows(item.rows), sums, own.given().epilogue.on(own.isa()));
    };
    const Tiling tiling = call.tiling(1, call.tokens());
    Index bytes = 0;
    const auto launch_with = [&](const auto& schedule) {
      if (graph != nullptr)
        return detail::record_launch<Parts>(*graph, std::move(arrays), schedule, tiling, body,
                                            options);
      const Result<LaunchPlan> plan =
          detail::process_launch<Parts>(schedule, tiling, body, options, runs);
      if (plan.ok()) bytes = plan->workspace_bytes;
      return plan.status();
    };
    const auto launch = [&] {
      return by_steps ? launch_with(EveryStep{}) : launch_with(schedule_);
    };
    const bool invariant = options_.context.resolved_batch_invariant();
    TILEWRIGHT_TRY(graph != nullptr ? launch()
                                    : with_reductions(arguments.epilogue, invariant, launch, runs));
    return bytes;
  }

  static Index blocks_of(const Call& call) {
    return call.size().output_size > 0 ? ceil_div(call.tokens(), call.size().rows) : 0;
  }

  /// Evens out the blocks, and returns whether there are so few that the workers should share their
  /// steps. It is for batch-invariant mode, where a split block must be cut at every step.
  bool splits_by_steps(Call& call, const detail::FusedPlan& settled) const {
    const Index workers = settled.workers;
    const Index steps = call.size().steps();
    if (settled.schedule != "auto" || !std::same_as<typename Parts::Schedule, schedule::Auto>)
      return false;
    // Workers that share a block each pack all its tokens, and one adds up their sums. From this
    // many tokens each, that costs more than reading all the weights in each worker.
    constexpr Index tokens_worth_a_block = 64;
    const bool has_enough =
        blocks_of(call) >= workers || call.tokens() >= tokens_worth_a_block * workers;
    if (!settled.rows) call.cut_tokens(has_enough ? workers : workers / std::gcd(workers, steps));
    const Index items = blocks_of(call) * steps;
    const bool keeps_workers_busy = 5 * items >= 4 * round_up(items, workers);
    return blocks_of(call) < workers && keeps_workers_busy;
  }

  FeedForwardSettings options_;
  typename Parts::Schedule schedule_;
};

}  // namespace tilewright
