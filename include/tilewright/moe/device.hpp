#pragma once

#include "tilewright/ffn/block.hpp"
#include "tilewright/moe/expert_rows.hpp"
#include "tilewright/schedule/ragged.hpp"

namespace tilewright {

/// Feed-forward networks of one shape.
template <class Function>
struct Experts {
  Index count;

  /// Returns an expert's FeedForwardWeights by its number. It is called repeatedly, on any worker.
  Function weights;

  std::optional<AnyArray> down_bias{};  ///< [count, output size]
};

template <class Function, class... Bias>
Experts(Index, Function, Bias...) -> Experts<Function>;

/// Where each token goes. Both are [tokens, choices].
struct Routes {
  Matrix<const Index> ids;  ///< An id of -1, or of the number of experts, means no expert.
  AnyArray weights;
};

namespace detail {

inline Status check_route_shapes(const Routes& routes, Index tokens) {
  const auto& [ids, weights] = routes;
  TILEWRIGHT_TRY(check_expert_count("a row of topk_ids", ids.columns()));
  if (ids.rows() == tokens && ids.columns() >= 0)
    return check_matrix("topk_weights", weights, ids.rows(), ids.columns());
  return invalid_value("topk_ids has shape [", ids.rows(), ", ", ids.columns(),
                       "]; it must have a row for each of the ", tokens, " tokens");
}

inline Status check_expert_ids(const Matrix<const Index>& ids, Index experts) {
  for (Index token = 0; token < ids.rows() && ids.columns() > 0; ++token) {
    for (Index choice = 0; choice < ids.columns(); ++choice) {
      if (const Index id = ids(token, choice); id < -1 || id > experts) {
        return invalid_value("topk_ids[", token, ", ", choice, "] is ", id,
                             "; it must be an expert, from 0 to ", experts - 1, ", or else -1 or ",
                             experts, " for none");
      }
    }
  }
  return {};
}

}  // namespace detail

/// out = epilogue(Σ weight × the expert's FFN of x), over each token's routes.
///
/// No permuted copy of the tokens or the results is made, and the same inputs give the same bits.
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
    return process(true, x, experts, routes, out, epilogues...).status();
  }

  /// The bytes of scratch memory that `run` would use.
  Result<Index> workspace_size(const auto& x, const auto& experts, const Routes& routes,
                               const AnyOutput& out, const auto&... epilogues) const {
    return process(false, x, experts, routes, out, epilogues...);
  }

  /// Returns the error with which `run` would refuse these arguments, if any.
  Status can_implement(const auto& x, const auto& experts, const Routes& routes,
                       const AnyOutput& out, const auto&... epilogues) const {
    return process(false, x, experts, routes, out, epilogues...).status();
  }

 private:
  using ExpertRows = detail::ExpertRows;
  using AnyExperts = Experts<FunctionRef<FeedForwardWeights(Index)>>;

  template <class Function, class Gate = detail::DefaultGate, Epilogue E = Identity>
  Result<Index> process(bool runs, const auto& x, const Experts<Function>& given,
                        const Routes& routes, const AnyOutput& out, const Gate& gate = {},
                        const E& epilogue = {}) const {
    using Erased = detail::AnyEpilogue<typename Parts::TargetList>;
    const AnyExperts experts{given.count, given.weights, given.down_bias};
    if (experts.count < 1)
      return invalid_value("there are ", experts.count, " experts; there must be at least 1");
    TILEWRIGHT_TRY(detail::check_expert_count("the layer", experts.count));
    return detail::with_gate(gate, experts.weights(0).gate.has_value(), [&](const auto& own) {
      return detail::catching_allocation([&] {
        return plan_and_launch({detail::without_prologue(x), detail::prologue_of(x), experts.count,
                                experts.weights, out, Erased(own), Erased(epilogue), options_},
                               experts, routes, runs);
      });
    });
  }

  Result<Index> plan_and_launch(const typename Call::Arguments& arguments,
                                const AnyExperts& experts, const Routes& routes, bool runs) const {
    Call call(arguments);
    TILEWRIGHT_TRY(call.check());
    TILEWRIGHT_TRY(check(experts, routes, call, arguments.out));

    const ExpertRows rows(routes.ids, experts.count);
    Index tallest = 0;
    Index routes_taken = 0;
    Index experts_used = 0;
    double cycles = 0;
    for (Index expert = 0; expert < experts.count; ++expert) {
      // The tiles depend on the checked experts' formats. In batch-invariant mode they must not
      // depend on the routes, so unused experts are checked too.
      if (rows.count(expert) == 0 && !options_.context.resolved_batch_invariant()) continue;
      if (const Status status = call.check_expert(expert); !status.ok())
        return Status(status.code(), "in expert ", expert, ", ", status.message());
      tallest = std::max(tallest, rows.count(expert));
      routes_taken += rows.count(expert);
      experts_used += rows.count(expert) > 0 ? 1 : 0;
      cycles += call.cycles(rows.count(expert)) * detail::real(call.size().inner_size);
    }
    LaunchOptions options = call.launch_options("moe", routes_taken);
    const Result<detail::FusedPlan> settled =
        detail::FusedPlan::of(options_.choice, options, call.isa(), formats::unit_depth, cycles);
    TILEWRIGHT_TRY(settled.status());
    const Result<bool> splits = settled->may_split(options_.context);
    TILEWRIGHT_TRY(splits.status());
    const bool invariant = options_.context.resolved_batch_invariant();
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
    const auto own = [&](IndexList all, const Item& item) {
      const Index most = call.size().rows;
      return all.part(rows.block(item.batch, item.rows.begin / most, most));
    };
    const auto compute = [&, own](auto& worker, const Item& item) {
      const IndexList tokens = own(rows.tokens(), item);
      const Tile results = worker.state(tokens.size, sums.columns());
      const bool biased = experts.down_bias && item.depth.begin == 0;
      if (biased)
        worker.assign(results, worker.load(view(*experts.down_bias).rows({item.batch, 1})));
      call.compute(worker, item, call.stage(worker, item, tokens), results, biased);
    };
    const auto commit = [&, own](auto& worker, const Item& item) {
      const IndexList tokens = own(rows.tokens(), item);
      const Tile weights = worker.gather_columns(worker.gather(view(routes.weights), tokens),
                                                 own(rows.choices(), item));
      worker.scatter_add(view(sums), tokens, worker.state(tokens.size, sums.columns()), weights);
    };
    return InOrder{compute, commit};
  }

  static Status check(const AnyExperts& experts, const Routes& routes, const Call& call,
                      const AnyArray& out) {
    TILEWRIGHT_TRY(detail::check_route_shapes(routes, call.tokens()));
    TILEWRIGHT_TRY(detail::check_expert_ids(routes.ids, experts.count));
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
