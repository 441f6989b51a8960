#pragma once

#include "tilewright/gemm/backend.hpp"
#include "tilewright/gemm/node.hpp"

namespace tilewright {

/// out = epilogue(a × b), summed in f32, from operands stored as A, B and D.
///
/// `a` is [..., M, K] and `out` is [..., M, N]; each is a Tensor or an Array, with any strides. `b`
/// is [..., K, N] likewise, or PackedWeights, or `both(b1, b2)`. Batch axes broadcast to `out`'s.
///
/// `with_prologue(a, norm)` in place of `a` normalises its rows as they are packed.
///
/// With B = Quantized, `b` is QuantizedWeights; with A = Quantized too, `a` is
/// QuantizedActivations. Operands of i8 or u8 are summed in i32, and that is the result if D is i32
/// and there is no epilogue. Otherwise an integer D is rounded, and saturates.
///
/// D may be void, for an output whose type is known only at run time.
///
/// A Gemm has no changing state: any number of threads may use one at once.
template <class A, class B, class D, class Parts = detail::Composition<>>
class Gemm {
  static_assert(detail::GemmTypes<A, B, D>,
                "Gemm<A, B, D> takes the element types f32, f16 and bf16; or i8 and u8 as both A "
                "and B; or Quantized as B, and perhaps as A too.");

  using Identity = epilogue::Accumulator<0>;
  using Backend = detail::Backend<A, B, Parts>;

 public:
  using Pipeline = typename Parts::Pipeline;
  using Schedule = typename Parts::Schedule;

  /// This composition with another pipeline policy, schedule, list of targets or tile copies, or
  /// with FastMath; or on a chip of tilewright/aicore.hpp.
  template <class Part>
  using with = Gemm<A, B, D, typename Parts::template With<std::remove_cvref_t<Part>, true>::Type>;

  Gemm() = default;
  explicit Gemm(const GemmOptions& options, const Pipeline& pipeline = {},
                const Schedule& schedule = {})
      : backend_{options, pipeline, schedule} {}

  /// Checks the arguments and chooses how to run.
  template <class E = Identity>
  Result<GemmPlan> plan(const auto& a, const auto& b, const auto& out,
                        const E& epilogue = {}) const {
    return detail::with_arguments<A, B, D, Result<GemmPlan>>(
        a, b, out, epilogue, [&](const auto& call) -> Result<GemmPlan> {
          TILEWRIGHT_TRY(call.check(Backend::reductions));
          const auto recipe = backend_.recipe(call);
          TILEWRIGHT_TRY(recipe.status());
          return GemmPlan(*recipe);
        });
  }

  /// Returns the error with which `run` would refuse these arguments, if any.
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
    return detail::with_arguments<A, B, D, Status>(a, b, out, epilogue, [&](const auto& call) {
      TILEWRIGHT_TRY(call.check(Backend::reductions));
      return backend_.with_plan(
          call, [&](const GemmPlan& planned) { return launch(planned, call, nullptr); });
    });
  }

  /// Runs a plan made earlier. `workspace` has `plan.workspace_bytes()` and is aligned to 64 bytes;
  /// without one, the calling thread's own is used.
  template <class E = Identity>
  Status execute(const GemmPlan& plan, const auto& a, const auto& b, const auto& out,
                 const E& epilogue = {}, std::span<std::byte> workspace = {}) const {
    return detail::with_arguments<A, B, D, Status>(a, b, out, epilogue, [&](const auto& call) {
      TILEWRIGHT_TRY(call.check(Backend::reductions));
      block::Workload work = call.workload();
      const Context& context = backend_.options.context;
      work.batch_invariant = context.resolved_batch_invariant();
      work.fast_math =
          Parts::fast_math && plan.recipe().work.fast_math && context.resolved_fast_math();
      TILEWRIGHT_TRY(detail::with_schedules(backend_.schedule, [&](detail::Schedules schedules) {
        return plan.check_serves(work, schedules);
      }));
      TILEWRIGHT_TRY(plan.memory_.check(workspace));
      TILEWRIGHT_TRY(backend_.check_target(plan.recipe()));
      return launch(plan, call, workspace.data());
    });
  }

  /// Adds to `graph` what `run` would do. The graph keeps a copy of the epilogue and of a Norm, and
  /// borrows the operands and any other prologue.
  template <class E = Identity>
  Status record(Graph& graph, const auto& a, const auto& b, const auto& out,
                const E& epilogue = {}) const {
    const E& kept = graph.keep(epilogue);
    return detail::with_arguments<A, B, D, Status>(a, b, out, kept, [&]<class Call>(Call call) {
      TILEWRIGHT_TRY(call.check(Backend::reductions));
      const auto recipe = backend_.recipe(call);
      TILEWRIGHT_TRY(recipe.status());
      const GemmPlan plan(*recipe);

      GraphArrays arrays;
      call.for_each_array([&](const epilogue::Operand& operand) { arrays.use(operand); });
      if (call.prologue) call.prologue = call.prologue->recorded(graph, arrays);
      if (plan.memory_.has_ring() || detail::reduces(kept)) {
        graph.add_call(std::move(arrays),
                       [own = *this, plan, call] { return own.launch(plan, call, nullptr); });
      } else {
        graph.add(std::move(arrays),
                  graph.make<detail::GemmNode<Parts, Call>>(plan.job_, plan.memory_, call,
                                                            backend_.pipeline, backend_.schedule));
      }
      return Status();
    });
  }

 private:
  template <class Call>
  Status launch(const GemmPlan& plan, const Call& call, std::byte* workspace) const {
    const auto only = [&](Index /*group*/, FunctionRef<void(const Call&)> use) { use(call); };
    return with_reductions(call.epilogue, plan.recipe().work.batch_invariant, [&] {
      return backend_.template launch<Call>({&plan.job_, 1}, plan.memory_, only, false, workspace);
    });
  }

  Backend backend_;
};

}  // namespace tilewright
