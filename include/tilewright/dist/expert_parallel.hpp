#pragma once

#include "tilewright/dist/compute_block.hpp"
#include "tilewright/dist/dispatcher.hpp"

namespace tilewright::dist {
namespace detail {

/// Divides the tokens between the workers, unless there is too little work to repay waking them.
inline void for_each_token(Workers workers, Index tokens, Index columns,
                           FunctionRef<void(Range)> function) {
  if (tokens * columns < (1 << 16)) workers.count = 1;
  workers.run([&](int worker, Tracer tracer) {
    tracer.enter(Phase::epilogue);
    function(even_part(tokens, workers.count, worker));
  });
}

/// One call of an ExpertParallel. It borrows its arguments.
template <class B, class Parts>
class ExpertExchange {
  using TargetList = typename Parts::TargetList;

 public:
  using Erased = tilewright::detail::AnyEpilogue<TargetList>;

  struct Arguments {
    tilewright::detail::Prologued<void> x;
    Experts<FunctionRef<FeedForwardWeights(Index)>> experts;
    const Routes& routes;
    AnyOutput out;
    Erased gate;
    Erased epilogue;
    FeedForwardSettings settings;
  };

  ExpertExchange(Exchange& exchange, const Arguments& arguments)
      : exchange_(exchange), given_(arguments), x_(arguments.x.array), out_(arguments.out) {}

  Status run() {
    TILEWRIGHT_TRY(exchange_.prepare<TargetList>());
    moe_ =
        Moe<B, Parts>({exchange_.context(), given_.settings.choice, given_.settings.activations});
    TILEWRIGHT_TRY(check());
    exchange_.state("expert_parallel_moe", "from [*, " + std::to_string(x_.columns()) + "] in " +
                                               std::string(name_of(x_.dtype())) + " to [*, " +
                                               std::to_string(out_.columns()) + "]");

    // The number of experts is known only after the census, so routes are counted up to the largest
    // id, and the ids are checked afterwards.
    const Matrix<const Index>& ids = given_.routes.ids;
    Index named = 0;
    for (Index token = 0; token < ids.rows(); ++token) {
      for (Index choice = 0; choice < ids.columns(); ++choice)
        named = std::max(named, std::min(ids(token, choice), most_groups) + 1);
    }
    const tilewright::detail::ExpertRows rows(ids, named);
    std::vector<Index> counts;
    for (Index expert = 0; expert < named; ++expert) counts.push_back(rows.count(expert));
    const Result<Census> census = exchange_.take_census(ids.rows(), given_.experts.count, counts);
    TILEWRIGHT_TRY(census.status());
    TILEWRIGHT_TRY(tilewright::detail::check_expert_ids(ids, census->all_groups()));

    const AllToAllV pattern{counts};
    const Traffic traffic = AnyPattern(pattern).traffic(*census, 1);
    const Index widest = std::max(x_.columns(), out_.columns());
    const Result<Clusters> clusters =
        exchange_.plan_clusters(traffic, widest, DType::f32, Work::take_rows);
    return clusters.ok() ? launch(*clusters, rows) : clusters.status();
  }

 private:
  Index tokens() const { return InputSpan::whole(x_).rows.size; }

  MessageCopier<TargetList> copier() const { return {exchange_.isa()}; }

  Status check() const {
    using namespace tilewright::detail;
    TILEWRIGHT_TRY(check_array("x", x_));
    if (x_.layout().rank() == 0)
      return invalid_value("x has no dimensions; it must be [..., input size]");
    if (given_.experts.count < 0)
      return invalid_value("there are ", given_.experts.count,
                           " experts; there must be at least 0");
    TILEWRIGHT_TRY(check_array("out", out_));
    TILEWRIGHT_TRY(
        check_shaped("out", out_, Shape{x_.layout()}.with_columns(out_.columns()).layout));
    TILEWRIGHT_TRY(check_route_shapes(given_.routes, tokens()));
    TILEWRIGHT_TRY(check_output("out", out_, {{"x", x_}, {"topk_weights", given_.routes.weights}}));
    TILEWRIGHT_TRY(check_epilogue(given_.epilogue, out_, out_.layout(),
                                  std::array{epilogue::Operand{"x", x_}}));
    if (given_.epilogue.products() > 1)
      return invalid_value("the epilogue reads 2 products; it must read 1");
    if (given_.x.prologue) TILEWRIGHT_TRY(given_.x.prologue->check(x_, out_, given_.epilogue));
    const Index experts = given_.experts.count;
    if (experts == 0) return {};
    TILEWRIGHT_TRY(check_expert_count("the layer", experts));

    std::vector<Index> each(static_cast<std::size_t>(experts));
    std::iota(each.begin(), each.end(), 0);
    ScratchAllocator none;
    const AnyArray rows = take_rows(none, experts, x_.columns(), x_.dtype());
    TILEWRIGHT_TRY(moe_.can_implement(rows, given_.experts, routes_to(each),
                                      take_rows(none, experts, out_.columns(), DType::f32),
                                      given_.gate));
    return check_apart_from_experts();
  }

  /// Checks that `out` overlaps none of the experts' arrays. The Moe cannot check this, because it
  /// writes to a buffer and never sees `out`.
  Status check_apart_from_experts() const {
    const auto check = [&](std::string_view name, const WeightView& layer) {
      return tilewright::detail::SlicedGemm<B, Parts>::check(name, layer, out_,
                                                             given_.settings.activations);
    };
    for (Index expert = 0; expert < given_.experts.count; ++expert) {
      const FeedForwardWeights own = given_.experts.weights(expert);
      TILEWRIGHT_TRY(check("up", own.up));
      TILEWRIGHT_TRY(check("down", own.down));
      if (own.gate) TILEWRIGHT_TRY(check("gate", *own.gate));
    }
    TILEWRIGHT_TRY(tilewright::detail::check_untouched(given_.gate, "out", out_));
    return tilewright::detail::check_output("out", out_, {{"down_bias", given_.experts.down_bias}});
  }

  /// Returns routes that send row i to expert `ids[i]` alone, with a weight of 1.
  static Routes routes_to(std::span<const Index> ids) {
    static constexpr f32 one = 1;
    return {row_major(ids.data(), std::ssize(ids), 1), array(&one, {std::ssize(ids), 1}, {0, 0})};
  }

  /// A site's scratch arrays. Their rows are in the order of the stage that carries the results
  /// back.
  struct Buffers {
    std::array<AnyOutput, 2> tokens;
    AnyOutput results;  ///< This holds results until they are quantised.
    Index* ids;
    AnyOutput prepared;  ///< This holds the rank's own tokens after their prologue, if any.
  };

  Buffers take_buffers(ScratchAllocator& memory, Index rows) const {
    return {exchange_.take_receive_buffers(memory, rows, x_.columns(), x_.dtype()),
            take_rows(memory, rows, exchange_.payload() == Payload::int8 ? out_.columns() : 0,
                      DType::f32),
            memory.take<Index>(rows),
            take_rows(memory, given_.x.prologue ? tokens() : 0, x_.columns(), x_.dtype())};
  }

  /// Runs this rank's experts on a cluster's tokens, and sends the results back.
  Status compute(const Cluster& cluster, const AnyOutput& tokens, const Buffers& buffers,
                 TransferEngine& back, const Workers& workers) const {
    for (const Run& run : cluster.runs)
      std::fill_n(buffers.ids + cluster.in_stage(run).begin, run.rows.size, run.group);
    return copier().send_results(
        back, cluster, workers, buffers.results, [&](const AnyOutput& results) {
          if (cluster.rows == 0) return Status();
          const Tracer tracer{workers.timelines};
          tracer.enter(Phase::multiply);
          Status status = moe_.run(
              *InputSpan{tokens, {0, cluster.rows}, {0, tokens.columns()}}.matrix(), given_.experts,
              routes_to({buffers.ids, static_cast<std::size_t>(cluster.rows)}), results,
              given_.gate);
          tracer.enter(Phase::wait);
          return status;
        });
  }

  Status launch(const Clusters& clusters, const tilewright::detail::ExpertRows& rows) {
    const int rank = exchange_.rank();
    const Index tallest = tallest_at_site(clusters, rank);
    const auto dispatcher_in = [&](ScratchAllocator& memory) {
      return Dispatcher<TargetList>(exchange_.isa(), rows, given_.routes, out_.columns(),
                                    exchange_.context().resolved_batch_invariant(), memory);
    };
    ScratchAllocator counted;
    take_buffers(counted, tallest);
    dispatcher_in(counted);

    return exchange_.launch(
        counted.bytes(), [&] { return facts_of_copy(x_); },
        [&](const Overlap& overlap, std::byte* workspace) {
          ScratchAllocator memory(workspace);
          const Buffers buffers = take_buffers(memory, tallest);
          const Dispatcher<TargetList> home = dispatcher_in(memory);
          TransferEngine there = exchange_.engine(0, x_.dtype());
          TransferEngine back = exchange_.engine(1, DType::f32);
          // Tokens and results share the clusters' rows, but may differ in width.
          const auto with_width_of = [](Cluster cluster, const AnyArray& tensor) {
            cluster.columns = {0, tensor.columns()};
            return cluster;
          };
          const auto tokens_of = [&](Index number) { return nth(buffers.tokens, number % 2); };

          const auto dispatch = [&](Index number, const Workers& workers) {
            return there.send(with_width_of(clusters.at_home(number, rank), x_), workers,
                              [&](const RunPart& part) {
                                home.dispatch(part, given_.x.prologue ? buffers.prepared : x_);
                              });
          };
          const auto receive = [&](Index number, const Workers& workers) {
            const Cluster cluster = with_width_of(clusters.at_site(number, rank), x_);
            return there.receive(
                cluster, workers, TransferEngine::Split::rows, Phase::receive,
                [&](const RunPart& part) {
                  copier().copy_out(part.message, part.in_rows(tokens_of(number),
                                                               cluster.in_stage(part.run).begin));
                });
          };
          const auto experts = [&](Index number, const Workers& workers) {
            return compute(with_width_of(clusters.at_site(number, rank), out_), tokens_of(number),
                           buffers, back, workers);
          };
          const auto combine = [&](Index number, const Workers& workers) {
            return back.receive(with_width_of(clusters.at_home(number, rank), out_), workers,
                                TransferEngine::Split::columns, Phase::reduce,
                                [&](const RunPart& part) { home.combine(part); });
          };

          const ClusterStep step(experts);
          for_each_token(overlap.computing(), tokens(), out_.columns(), [&](Range own) {
            home.clear(own);
            for (Index token = own.begin; given_.x.prologue && token < own.end(); ++token)
              given_.x.prologue->apply(exchange_.isa(), {x_, token}, {buffers.prepared, token});
          });
          TILEWRIGHT_TRY(
              overlap.run(clusters.count(), &step,
                          std::array{CommStep{Exchange::lead(), dispatch}, CommStep{1, receive},
                                     CommStep{-exchange_.lag(), combine}}));
          TILEWRIGHT_TRY(exchange_.confirm());
          for_each_token(overlap.computing(), tokens(), out_.columns(), [&](Range own) {
            epilogue::detail::write_rows(home.totals(own), own.begin, out_,
                                         given_.epilogue.on(exchange_.isa()));
          });
          return Status();
        });
  }

  Exchange& exchange_;
  const Arguments& given_;
  const AnyArray& x_;
  const AnyOutput& out_;
  Moe<B, Parts> moe_;
};

}  // namespace detail

/// A Moe whose experts are divided between the ranks in rank order. Each rank has its own tokens,
/// and their routes number the experts across the whole team. A few experts at a time receive their
/// tokens, compute and send their results back, while the other experts' transfers continue.
template <class B, class Parts = tilewright::detail::Composition<>>
class ExpertParallel {
 public:
  template <class Part>
  using with = ExpertParallel<B, typename Parts::template With<std::remove_cvref_t<Part>>::Type>;

  ExpertParallel() = default;
  explicit ExpertParallel(const Transfer& transfer, const FeedForwardSettings& settings = {})
      : transfer_(transfer), settings_(settings) {}

  /// The arguments are those of a Moe, but `experts` has only this rank's experts, and may be
  /// empty. On an error, `out` has not been written.
  template <class Function, class Gate = tilewright::detail::DefaultGate,
            Epilogue E = epilogue::Accumulator<0>>
  Status run(comm::Team& team, const auto& x, const Experts<Function>& experts,
             const Routes& routes, const AnyOutput& out, const Gate& gate = {},
             const E& epilogue = {}) const {
    using Call = detail::ExpertExchange<B, Parts>;
    using Erased = typename Call::Erased;
    return comm::detail::call(team, [&](comm::detail::Collective& call) {
      const bool gated = experts.count > 0 && experts.weights(0).gate.has_value();
      return tilewright::detail::with_gate(gate, gated, [&](const auto& own) {
        detail::Exchange exchange(call, transfer_, settings_.context);
        return Call(exchange,
                    {{tilewright::detail::without_prologue(x), tilewright::detail::prologue_of(x)},
                     {experts.count, experts.weights, experts.down_bias},
                     routes,
                     out,
                     Erased(own),
                     Erased(epilogue),
                     settings_})
            .run();
      });
    });
  }

 private:
  Transfer transfer_;
  FeedForwardSettings settings_;
};

}  // namespace tilewright::dist
