#pragma once

#include "tilewright/moe/sliced.hpp"
#include "tilewright/schedule/ragged.hpp"

namespace tilewright {

/// out = epilogue(Σ weight × the expert's FFN of x), over each token's routes.
///
/// No permuted copy of the tokens or the results is made, and the same inputs give the same bits.
/// A few tokens are computed by slices of the experts, and more by whole experts.
/// The rest is as in Ffn, except that the gate's arrays may have a matrix for each expert, and that
/// the largest blocks are scheduled first.
template <class B, class Parts = detail::Composition<>>
class Moe {
  static_assert(detail::FeedForwardType<B>, "Moe<B> takes f32, f16, bf16, Quantized or void.");
  static_assert(std::same_as<typename Parts::Schedule, schedule::Auto>,
                "A Moe takes no schedule: its blocks differ in size, and go largest first.");
  using Identity = epilogue::Accumulator<0>;
  using Call = detail::FeedForwardCall<B, Parts>;

 public:
  template <class Part>
  using with = Moe<B, typename Parts::template With<std::remove_cvref_t<Part>>::Type>;

  Moe() = default;
  explicit Moe(const FeedForwardSettings& options) : options_(options) {}

  /// The arguments are `(x, experts, routes, out)`, then perhaps a gate and an epilogue. On an
  /// error, nothing has been written.
  Status run(const auto& x, const auto& experts, const Routes& routes, const AnyOutput& out,
             const auto&... epilogues) const {
    return process({true}, x, experts, routes, out, epilogues...).status();
  }

  /// Adds to `graph` what `run` would do, as Ffn's `record` does. The graph keeps a copy of
  /// `experts`, and reads the routes in each replay.
  Status record(Graph& graph, const auto& x, const auto& experts, const Routes& routes,
                const AnyOutput& out, const auto&... epilogues) const {
    return process({false, &graph}, x, graph.keep(experts), routes, out, epilogues...).status();
  }

  /// The bytes of scratch memory that `run` would use.
  Result<Index> workspace_size(const auto& x, const auto& experts, const Routes& routes,
                               const AnyOutput& out, const auto&... epilogues) const {
    return process({}, x, experts, routes, out, epilogues...);
  }

  /// Returns the error with which `run` would refuse these arguments, if any.
  Status can_implement(const auto& x, const auto& experts, const Routes& routes,
                       const AnyOutput& out, const auto&... epilogues) const {
    return process({}, x, experts, routes, out, epilogues...).status();
  }

 private:
  using ExpertRows = detail::ExpertRows;
  using AnyExperts = detail::AnyExperts;
  using Sliced = detail::SlicedMoe<B, Parts>;

  struct Purpose {
    bool runs = false;
    Graph* graph = nullptr;
  };

  template <class Function, class Gate = detail::DefaultGate, Epilogue E = Identity>
  Result<Index> process(const Purpose& purpose, const auto& x, const Experts<Function>& given,
                        const Routes& routes, const AnyOutput& out, const Gate& gate = {},
                        const E& epilogue = {}) const {
    using detail::kept_by;
    using Erased = detail::AnyEpilogue<typename Parts::TargetList>;
    const AnyExperts experts{given.count, given.weights, given.down_bias};
    if (experts.count < 1)
      return invalid_value("there are ", experts.count, " experts; there must be at least 1");
    TILEWRIGHT_TRY(detail::check_expert_count("the layer", experts.count));
    return detail::with_gate(gate, experts.weights(0).gate.has_value(), [&](const auto& own) {
      return detail::catching_allocation([&]() -> Result<Index> {
        const typename Call::Arguments arguments{detail::without_prologue(x),
                                                 detail::prologue_of(x),
                                                 experts.count,
                                                 experts.weights,
                                                 out,
                                                 Erased(kept_by(purpose.graph, own)),
                                                 Erased(kept_by(purpose.graph, epilogue)),
                                                 options_};
        if (purpose.graph == nullptr)
          return plan_and_launch(arguments, experts, routes, purpose.runs);
        TILEWRIGHT_TRY(add_to(*purpose.graph, arguments, experts, routes));
        return 0;
      });
    });
  }

  /// Many tokens are planned from their routes, and so run between two of the graph's launches.
  static Status add_to(Graph& graph, const typename Call::Arguments& given,
                       const AnyExperts& experts, const Routes& routes) {
    GraphArrays arrays;
    const auto& arguments = given.recorded(graph, arrays);
    arrays.read(routes.ids, routes.weights, experts.down_bias);
    Call call(arguments);
    TILEWRIGHT_TRY(check(experts, routes, call));
    for (Index expert = 0; expert < experts.count; ++expert)
      TILEWRIGHT_TRY(check_expert(call, expert));
    if (detail::reduces(arguments.epilogue))
      return invalid_value("a recorded MoE's epilogue must not reduce");

    Sliced* sliced = nullptr;
    if (Sliced::suits(call, routes)) {
      sliced = &graph.make<Sliced>(call, experts, routes);
      TILEWRIGHT_TRY(sliced->plan(Sliced::Routing::any, false));
    }
    const auto check_ids = [ids = routes.ids, count = experts.count] {
      return detail::check_expert_ids(ids, count);
    };
    TILEWRIGHT_TRY(graph.add_check(GraphArrays().read(routes.ids), check_ids));
    if (sliced != nullptr) {
      graph.add(std::move(arrays), *sliced);
      return {};
    }
    graph.add_call(std::move(arrays), [&arguments, experts, routes] {
      return Moe(arguments.options).plan_and_launch(arguments, experts, routes, true).status();
    });
    return {};
  }

  Result<Index> plan_and_launch(const typename Call::Arguments& arguments,
                                const AnyExperts& experts, const Routes& routes, bool runs) const {
    Call call(arguments);
    TILEWRIGHT_TRY(check(experts, routes, call));
    TILEWRIGHT_TRY(detail::check_expert_ids(routes.ids, experts.count));

    const ExpertRows rows(routes.ids, experts.count);
    const bool invariant = options_.context.resolved_batch_invariant();
    Index tallest = 0;
    Index routes_taken = 0;
    Index experts_used = 0;
    double cycles = 0;
    for (Index expert = 0; expert < experts.count; ++expert) {
      // The tiles and the operands' type depend on the checked experts' formats. Where they must
      // not depend on the routes, unused experts are checked too.
      if (rows.count(expert) == 0 && !invariant && call.operand() == DType::f32) continue;
      TILEWRIGHT_TRY(check_expert(call, expert));
      tallest = std::max(tallest, rows.count(expert));
      routes_taken += rows.count(expert);
      experts_used += rows.count(expert) > 0 ? 1 : 0;
      cycles += call.cycles(rows.count(expert)) * detail::real(call.size().inner_size);
    }
    if (Sliced::suits(call, routes)) return Sliced(call, experts, routes).process(runs);

    LaunchOptions options = call.launch_options("moe", routes_taken);
    const Result<detail::FusedPlan> settled =
        detail::FusedPlan::of(options_.choice, options, call.isa(), formats::unit_depth, cycles);
    TILEWRIGHT_TRY(settled.status());
    const Result<bool> splits = settled->may_split(options_.context);
    TILEWRIGHT_TRY(splits.status());
    if (arguments.out.layout().empty()) {
      if (runs)
        TILEWRIGHT_TRY(with_reductions(arguments.epilogue, invariant, [] { return Status(); }));
      return 0;
    }

    call.choose_tiles(*settled, tallest);
    const auto schedule = deal(call, rows, experts.count, *settled, *splits);
    const Tiling tiling = call.tiling(experts.count, tallest);
    const auto annotate = [&](detail::CallFacts& facts) { facts.matrices = experts_used; };
    options.workers = settled->workers;
    options.annotate = annotate;
    options.source = settled->source;
    const Index columns = call.size().output_size;
    const Index sums_bytes = call.tokens() * columns * bytes_of<f32>;
    if (!runs) {
      const auto none = row_major(static_cast<f32*>(nullptr), call.tokens(), columns);
      const Result<LaunchPlan> plan =
          plan_launch<Parts>(schedule, tiling, program(call, rows, experts, routes, none), options);
      TILEWRIGHT_TRY(plan.status());
      return plan->workspace_bytes + sums_bytes;
    }

    // Each token's results are added up in f32, and only then go through the epilogue.
    const auto for_each_token = [&](FunctionRef<void(Range)> function) {
      const Index bytes_to_share = settled->workers > 1 ? 2 * sums_bytes : 0;
      return detail::for_each_share(options_.context, call.tokens(), 1, bytes_to_share, function);
    };
    TILEWRIGHT_TRY(detail::with_table<f32>(call.tokens() * columns, [&](std::span<f32> memory) {
      const RowMajor<f32> sums = row_major(memory.data(), call.tokens(), columns);
      TILEWRIGHT_TRY(for_each_token(
          [&](Range own) { std::fill_n(sums.address(own.begin, 0), own.size * columns, 0.0F); }));
      TILEWRIGHT_TRY(
          launch<Parts>(schedule, tiling, program(call, rows, experts, routes, sums), options));
      return with_reductions(arguments.epilogue, invariant, [&] {
        return for_each_token([&](Range own) {
          epilogue::detail::write_rows(sums.slice_rows(own), own.begin, arguments.out,
                                       arguments.epilogue.on(call.isa()));
        });
      });
    }));
    return 0;
  }

  /// An item's batch is an expert, and its rows are a block of that expert's routes. Its tokens are
  /// gathered as they are staged, and its results are scattered, with their weights, into `sums`.
  static auto program(const Call& call, const ExpertRows& rows, const AnyExperts& experts,
                      const Routes& routes, const RowMajor<f32>& sums) {
    const auto own = [&](const Item& item) {
      const Index most = call.size().rows;
      return rows.block(item.batch, item.rows.begin / most, most);
    };
    const auto compute = [&, own](auto& worker, const Item& item) {
      const IndexList tokens = IndexList(rows.tokens()).part(own(item));
      const Tile results = worker.state(tokens.size, sums.columns());
      const bool biased =
          item.depth.begin == 0 &&
          detail::start_from_bias(worker, results, experts, item.batch, {0, sums.columns()});
      call.compute(worker, item, call.stage(worker, item, tokens), results, biased);
    };
    const auto commit = [&, own](auto& worker, const Item& item) {
      const Tile results = worker.state(own(item).size, sums.columns());
      detail::add_results(worker, results, routes, rows, own(item), view(sums));
    };
    return InOrder{compute, commit};
  }

  static Status check_expert(Call& call, Index expert) {
    const Status status = call.check_expert(expert);
    return status.ok() ? status
                       : Status(status.code(), "in expert ", expert, ", ", status.message());
  }

  /// Checks everything but the ids and the experts' weights.
  static Status check(const AnyExperts& experts, const Routes& routes, Call& call) {
    TILEWRIGHT_TRY(call.check());
    TILEWRIGHT_TRY(detail::check_route_shapes(routes, call.tokens()));
    const AnyArray out = call.given().out;
    if (experts.down_bias)
      TILEWRIGHT_TRY(
          detail::check_matrix("down_bias", *experts.down_bias, experts.count, out.columns()));
    return detail::check_output(
        "out", out, {{"topk_weights", routes.weights}, {"down_bias", experts.down_bias}});
  }

  /// Schedules the experts' blocks. In batch-invariant mode they stay in order, so that a token's
  /// results are added in the order of its experts.
  schedule::Ragged deal(const Call& call, const ExpertRows& rows, Index experts,
                        const detail::FusedPlan& settled, bool splits) const {
    constexpr Index cycles_worth_a_piece = 100000;
    const auto& size = call.size();
    std::vector<schedule::RaggedBlock> blocks;
    for (Index expert = 0; expert < experts; ++expert) {
      for (Index block = 0; block * size.rows < rows.count(expert); ++block) {
        const Index height = rows.block(expert, block, size.rows).size;
        const double step = call.cycles(height) * detail::real(size.step);
        blocks.push_back({{expert, block, 0, {0, size.steps()}}, static_cast<Index>(step) + 1});
      }
    }
    if (options_.context.resolved_batch_invariant()) return schedule::Ragged::in_order(blocks);
    return {blocks,
            {splits ? settled.workers : 1, settled.forces_workers ? 1 : cycles_worth_a_piece}};
  }

  FeedForwardSettings options_;
};

}  // namespace tilewright
