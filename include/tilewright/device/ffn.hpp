#pragma once

#include "tilewright/device/feed_forward/call.hpp"
#include "tilewright/kernel/ffn_kernel.hpp"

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

  /// On an error, nothing has been written.
  template <class Gate = detail::DefaultGate, Epilogue E = Identity>
  Status run(const auto& x, const FeedForwardWeights& weights, const AnyOutput& out,
             const Gate& gate = {}, const E& epilogue = {}) const {
    return process(x, weights, out, gate, epilogue, true).status();
  }

  /// The bytes of scratch memory that `run` would use.
  template <class Gate = detail::DefaultGate, Epilogue E = Identity>
  Result<Index> workspace_size(const auto& x, const FeedForwardWeights& weights,
                               const AnyOutput& out, const Gate& gate = {},
                               const E& epilogue = {}) const {
    return process(x, weights, out, gate, epilogue, false);
  }

  /// Why `run` would refuse these arguments, if it would.
  template <class Gate = detail::DefaultGate, Epilogue E = Identity>
  Status can_implement(const auto& x, const FeedForwardWeights& weights, const AnyOutput& out,
                       const Gate& gate = {}, const E& epilogue = {}) const {
    return process(x, weights, out, gate, epilogue, false).status();
  }

 private:
  using AnySchedule = schedule::detail::AnySchedule;

  /// Its slots are added up in the order in which one worker would add the steps.
  static constexpr AnySchedule every_step{
      detail::default_part<schedule::SplitK<AnySwizzle, std::numeric_limits<Index>::max()>>};

  Result<Index> process(const auto& x, const FeedForwardWeights& weights, const AnyOutput& out,
                        const auto& gate, const auto& epilogue, bool runs) const {
    using Erased = detail::AnyEpilogue<typename Parts::TargetList>;
    const auto only = [&](Index /*expert*/) { return weights; };
    return detail::with_gate(gate, weights.gate.has_value(), [&](const auto& own) {
      return process({detail::without_prologue(x), detail::prologue_of(x), 1, only, out,
                      Erased(own), Erased(epilogue), options_},
                     runs);
    });
  }

  Result<Index> process(const typename Call::Arguments& arguments, bool runs) const {
    return detail::with_schedules(schedule_, [&](detail::Schedules schedules) {
      return detail::catching_allocation([&]() -> Result<Index> {
        Call call(arguments);
        TILEWRIGHT_TRY(call.check());
        const Result<int> threads =
            detail::workers_for(options_.choice, formats::unit_depth, options_.context,
                                call.cycles(call.tokens()) * detail::real(call.size().inner_size));
        TILEWRIGHT_TRY(threads.status());
        constexpr Index step_multiple = 4;  // So that two or four workers get equal shares.
        call.choose_tiles(call.tokens(), *threads, step_multiple);
        const bool invariant = options_.context.resolved_batch_invariant();
        const bool by_steps = invariant && deals_steps(call, *threads);
        const Index blocks = blocks_of(call);

        // Where blocks can be neither cut nor dealt out, the workers share each product.
        const bool shared = (invariant || !call.divisible()) && !by_steps && blocks < *threads;
        const schedule::Grid grid{1, blocks, 1, call.size().steps(), shared ? 1 : *threads};
        const Result<const AnySchedule*> schedule =
            by_steps ? &every_step : choose(schedules, grid, call);
        TILEWRIGHT_TRY(schedule.status());
        call.begin_plan(shared ? *threads : 1);
        TILEWRIGHT_TRY(plan_items(call, **schedule, grid));
        return launch(arguments, call, **schedule, grid, shared ? *threads : 0, runs);
      });
    });
  }

  static Index blocks_of(const Call& call) {
    return call.size().output_size > 0 ? ceil_div(call.tokens(), call.size().rows) : 0;
  }

  /// For batch-invariant mode, where K may be cut only at every step. It evens out the blocks, and
  /// says whether there are too few of them, so that their steps should be dealt out.
  bool deals_steps(Call& call, Index workers) const {
    const Index steps = call.size().steps();
    if (options_.choice.schedule != "auto") return false;
    // Workers that share a block each pack all its tokens, and one adds up their sums. From this
    // many tokens each, that costs more than reading all the weights in each worker.
    constexpr Index tokens_worth_a_block = 64;
    const bool has_enough =
        blocks_of(call) >= workers || call.tokens() >= tokens_worth_a_block * workers;
    call.cut_tokens(has_enough ? workers : workers / std::gcd(workers, steps));
    const Index items = blocks_of(call) * steps;
    const bool keeps_workers_busy = 5 * items >= 4 * round_up(items, workers);
    return blocks_of(call) < workers && keeps_workers_busy;
  }

  /// That which ends soonest.
  Result<const AnySchedule*> choose(detail::Schedules schedules, const schedule::Grid& grid,
                                    const Call& call) const {
    const Result<int> named = detail::find_named(schedules, options_.choice.schedule, "schedule");
    TILEWRIGHT_TRY(named.status());
    const AnySchedule* best = nullptr;
    double least = 0;
    for (const AnySchedule& schedule : schedules) {
      const auto number = &schedule - schedules.data();
      if (*named >= 0 ? number != *named : number > 0 && schedule.on_request()) continue;
      if (schedule.splits_k() && options_.context.resolved_batch_invariant()) continue;
      if (const double most = cycles(schedule, grid, call); best == nullptr || most < least) {
        best = &schedule;
        least = most;
      }
    }
    if (best != nullptr) return best;
    return detail::refuse_to_split(detail::nth(schedules, std::max(*named, 0)).name());
  }

  /// Of the busiest worker. Cores differ in pace, so its last share ends a little late.
  static double cycles(const AnySchedule& schedule, const schedule::Grid& grid, const Call& call) {
    constexpr double straggling = 0.03;
    const auto& size = call.size();
    const double step = call.cycles(size.rows) * detail::real(size.step);
    const double piece = 60000 + 4 * detail::real(size.rows * size.output_size);
    std::vector<double> workers(static_cast<std::size_t>(grid.workers));
    for (Index share = 0, shares = schedule.outline(grid).shares; share < shares; ++share) {
      const double pace = 1 + (share + grid.workers >= shares ? straggling : 0);
      schedule::for_each_item(schedule, grid, share, [&](const schedule::WorkItem& item) {
        detail::nth(workers, share % grid.workers) +=
            pace * step * detail::real(item.k_steps.size) + (item.slots.size > 0 ? piece : 0);
      });
    }
    return std::ranges::max(workers);
  }

  static Status plan_items(Call& call, const AnySchedule& schedule, const schedule::Grid& grid) {
    Status status;
    for (Index share = 0, shares = schedule.outline(grid).shares; share < shares; ++share) {
      schedule::for_each_item(schedule, grid, share, [&](const schedule::WorkItem& item) {
        const Range tokens =
            Range{0, call.tokens()}.part(item.row * call.size().rows, call.size().rows);
        if (status.ok())
          status = call.plan(0, tokens.size, call.size().columns_of(item.k_steps),
                             kernel::detail::FfnKernel::continues(item));
      });
    }
    return status;
  }

  /// With `sharers`, one loop runs on the caller and each product on that many workers.
  Result<Index> launch(const typename Call::Arguments& arguments, const Call& call,
                       const AnySchedule& schedule, const schedule::Grid& grid, int sharers,
                       bool runs) const {
    const auto loops = static_cast<int>(std::min(grid.workers, schedule.outline(grid).shares));
    const Index worker_bytes = call.worker_bytes();
    detail::ScratchAllocator counted;
    const kernel::detail::FfnKernel measured(call.size(), schedule, grid, loops, counted);
    const Index bytes = counted.bytes() + loops * worker_bytes;
    if (!runs || loops == 0) return bytes;

    const auto body = [&](const detail::Workers& workers, std::byte* workspace) {
      detail::ScratchAllocator memory(workspace);
      kernel::detail::FfnKernel kernel(call.size(), schedule, grid, loops, memory);
      kernel.prepare();
      workers.first(loops).run([&](int number, detail::Tracer tracer) {
        detail::ScratchAllocator own(workspace + memory.bytes() + number * worker_bytes);
        typename Call::Worker worker(call, own, sharers > 0 ? workers : workers.alone(tracer));
        detail::on_target<typename Parts::TargetList>(call.isa(), [&]<class Target>(Target) {
          kernel.run<Target>(number, worker, arguments.out, arguments.epilogue.on(call.isa()),
                             tracer);
        });
      });
    };
    const auto facts = [&] { return call.facts("ffn", schedule.name(), call.tokens(), 1); };
    TILEWRIGHT_TRY(detail::with_workers(options_.context, std::max(loops, sharers), bytes, nullptr,
                                        facts, body));
    return bytes;
  }

  FeedForwardSettings options_;
  typename Parts::Schedule schedule_;
};

}  // namespace tilewright
