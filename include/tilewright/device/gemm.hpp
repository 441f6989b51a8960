#pragma once

#include "tilewright/block/main_loop.hpp"
#include "tilewright/device/composition.hpp"
#include "tilewright/device/gemm_arguments.hpp"
#include "tilewright/device/gemm_plan.hpp"
#include "tilewright/epilogue/program_evaluation.hpp"
#include "tilewright/runtime/workspace.hpp"

namespace tilewright {

/// out = epilogue(a × b), summed in f32, from operands stored as A, B and D.
///
/// `a` is [..., M, K] and `out` is [..., M, N]; each is a Tensor or an Array, with any strides. `b`
/// is [..., K, N] likewise, or PackedWeights, or `both(b1, b2)`. Batch axes broadcast to `out`'s.
/// D may be void, for an output whose type is known only at run time.
///
/// A Gemm has no changing state: any number of threads may use one at once.
template <class A, class B, class D, class Parts = detail::Composition<>>
class Gemm {
  static_assert(Element<A> && Element<B> && (Element<D> || std::same_as<D, void>),
                "Gemm<A, B, D> takes the element types f32, f16 and bf16.");

  using Identity = epilogue::Accumulator<0>;
  using TargetList = typename Parts::TargetList;

 public:
  using Pipeline = typename Parts::Pipeline;
  using Schedule = typename Parts::Schedule;

  /// This composition with another pipeline policy, schedule or list of targets.
  template <class Part>
  using with = Gemm<A, B, D, typename Parts::template With<Part>::Type>;

  Gemm() = default;
  explicit Gemm(const GemmOptions& options, const Pipeline& pipeline = {},
                const Schedule& schedule = {})
      : options_(options), pipeline_(pipeline), schedule_(schedule) {}

  /// Checks the arguments and chooses how to run.
  template <class E = Identity>
  Result<GemmPlan> plan(const auto& a, const auto& b, const auto& out,
                        const E& epilogue = {}) const {
    return with_arguments<Result<GemmPlan>>(a, b, out, epilogue,
                                            [&](const auto& call) { return make_plan(call); });
  }

  /// Why `run` would refuse these arguments, if it would.
  template <class E = Identity>
  Status can_implement(const auto& a, const auto& b, const auto& out,
                       const E& epilogue = {}) const {
    return plan(a, b, out, epilogue).status();
  }

  /// The bytes of scratch memory that `run` would use.
  template <class E = Identity>
  Result<Index> workspace_size(const auto& a, const auto& b, const auto& out,
                               const E& epilogue = {}) const {
    const Result<GemmPlan> planned = plan(a, b, out, epilogue);
    TILEWRIGHT_TRY(planned.status());
    return planned->workspace_bytes();
  }

  /// Plans and runs. On an error, nothing has been written.
  template <class E = Identity>
  Status run(const auto& a, const auto& b, const auto& out, const E& epilogue = {}) const {
    return with_arguments<Status>(a, b, out, epilogue, [&](const auto& call) {
      const Result<GemmPlan> planned = make_plan(call);
      return planned.ok() ? launch(*planned, call, {}) : planned.status();
    });
  }

  /// Runs a plan made earlier. `workspace` has `plan.workspace_bytes()` and is aligned to 64 bytes;
  /// without one, the calling thread's own is used.
  template <class E = Identity>
  Status execute(const GemmPlan& plan, const auto& a, const auto& b, const auto& out,
                 const E& epilogue = {}, std::span<std::byte> workspace = {}) const {
    return with_arguments<Status>(a, b, out, epilogue, [&](const auto& call) {
      TILEWRIGHT_TRY(call.check());
      TILEWRIGHT_TRY(plan.check_serves(call.workload(), workspace));
      if (!TargetList::dispatch(plan.isa(), [](auto /*target*/) {})) {
        return invalid_value("the plan is for ", name_of(plan.isa()),
                             "; it must be for one of this composition's targets");
      }
      return launch(plan, call, workspace);
    });
  }

 private:
  /// Gives `function` the arguments in their inner form, or fails to compile with one sentence.
  template <class Outcome, class Left, class Right, class Out, class E, class Function>
  static Outcome with_arguments(const Left& a, const Right& b, const Out& out, const E& epilogue,
                                const Function& function) {
    constexpr bool a_fits = std::convertible_to<Left, Array<const A>>;
    constexpr bool b_fits = detail::RightOperand<Right, B>;
    constexpr bool out_fits = std::convertible_to<Out, Array<D>>;
    static_assert(a_fits, "a must be a Tensor or an Array of the A in Gemm<A, B, D>.");
    static_assert(b_fits,
                  "b must be a Tensor, an Array or PackedWeights of the B in Gemm<A, B, D>.");
    static_assert(out_fits, "out must be a writable Tensor or Array of the D in Gemm<A, B, D>.");
    static_assert(
        Epilogue<E>,
        "The epilogue must be a tree or a Program; wrap a lambda as tw::map(tw::acc, lambda).");
    if constexpr (a_fits && b_fits && out_fits && Epilogue<E>) {
      using Source = std::remove_cvref_t<decltype(detail::products_of(b)[0])>;
      return function(
          detail::GemmArguments<A, Source, D, E>{a, detail::products_of(b), out, epilogue});
    } else {
      return Status();
    }
  }

  Result<GemmPlan> make_plan(const auto& call) const {
    TILEWRIGHT_TRY(call.check());
    return make_plan(call.workload());
  }

  Result<GemmPlan> make_plan(const block::Workload& work) const {
    const Result<Isa> isa = TargetList::choose(options_.context.isa);
    TILEWRIGHT_TRY(isa.status());
    const Result<Executor*> executor = options_.context.resolved_executor();
    TILEWRIGHT_TRY(executor.status());

    block::Machine machine;
    TargetList::dispatch(*isa, [&]<class Target>(Target) {
      using Atom = typename Target::template AtomFor<A, B>;
      machine = block::Machine::of<Atom>(caches(), std::max(1, (*executor)->concurrency()));
    });
    block::Blocking blocking = pipeline_.blocking(work, machine);
    if (options_.block) TILEWRIGHT_TRY(detail::force_block(*options_.block, work.shape, blocking));
    TILEWRIGHT_TRY(block::detail::check_blocking(blocking, work));
    if constexpr (requires { schedule_.check(); }) TILEWRIGHT_TRY(schedule_.check());

    const GemmShape shape = blocking.transposed ? work.shape.transposed() : work.shape;
    const Index items =
        schedule_.size(kernel::detail::grid_of(shape, work.batches, blocking.block));
    blocking.workers = static_cast<int>(std::min<Index>(blocking.workers, items));
    return GemmPlan(*isa, work, blocking, machine.operand);
  }

  template <class Source, class E>
  Status launch(const GemmPlan& plan, const detail::GemmArguments<A, Source, D, E>& call,
                std::span<std::byte> workspace) const {
    const epilogue::detail::Writer writer(call.epilogue, call.out, plan.blocking_.transposed);
    if constexpr (std::same_as<Source, Array<const B>>) {
      if (plan.blocking_.transposed) {
        return launch(plan, call.b[0].transposed(), detail::products_of(call.a.transposed()),
                      writer, workspace);
      }
    }
    return launch(plan, call.a, call.b, writer, workspace);
  }

  template <class Left, class Source, class Writer>
  Status launch(const GemmPlan& plan, const Array<const Left>& a,
                const block::detail::Products<Source>& b, const Writer& writer,
                std::span<std::byte> workspace) const {
    if (plan.workers() == 0) return {};
    const Result<Executor*> executor = options_.context.resolved_executor();
    TILEWRIGHT_TRY(executor.status());

    kernel::detail::GemmKernel kernel(schedule_, plan.loop_workload().shape, writer.layout(),
                                      plan.blocking_.block, plan.workers());
    const auto run_workers = [&](std::byte* scratch) {
      const auto worker = [&](int number) {
        TargetList::dispatch(plan.isa(), [&]<class Target>(Target) {
          using Atom = typename Target::template AtomFor<A, B>;
          kernel.run(number, block::detail::MainLoop<Atom, Left, Source, Writer>(
                                 a, b, writer, plan.blocking_, plan.scratch_,
                                 scratch + number * plan.scratch_.bytes()));
        });
      };
      plan.workers() == 1 ? worker(0) : (*executor)->run(plan.workers(), worker);
    };

    if (workspace.data() == nullptr)
      return detail::with_workspace(plan.workspace_bytes(), run_workers);
    run_workers(workspace.data());
    return {};
  }

  GemmOptions options_;
  Pipeline pipeline_;
  Schedule schedule_;
};

}  // namespace tilewright
