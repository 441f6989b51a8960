#pragma once

#include "tilewright/attention/facts.hpp"
#include "tilewright/attention/plan.hpp"
#include "tilewright/device/composition.hpp"
#include "tilewright/device/workers.hpp"
#include "tilewright/epilogue/functions.hpp"

namespace tilewright {

/// out = softmax(variant(scale × query × keyᵀ)) × value, a tile at a time. Sums are f32. If all
/// three are bf16 and the target has a bf16 atom, the softmax's weights are rounded to bf16 for it.
///
/// The layout, which is attention::Dense, Varlen or Paged, says what shapes the arrays have. Any
/// strides will do. Query heads are dealt in turn to the key heads, an equal number to each. A row
/// that sees no key is zero, and a key that it does not see has no effect on it.
///
/// Storage is the type of the keys and values: an Element, i8 or a Float8; or void, if it is known
/// only at run time. An Attention has no changing state.
template <class Storage, class Variant = attention::Plain, class TargetList = AllTargets>
class Attention {
  static_assert(std::is_void_v<Storage> || detail::Cached<Storage>,
                "Attention<Storage> takes f32, f16, bf16, i8, f8_e4m3, f8_e5m2 or void.");
  static_assert(!detail::ChipTag<Variant>, "Only Gemm and GroupedGemm run on a chip.");
  static_assert(attention::detail::Variant<Variant> || detail::ChipTag<Variant>,
                "An attention variant needs one of the hooks score, mask, keys and for_query.");
  using Call = kernel::detail::AttentionCall;

 public:
  /// This composition with another variant or list of targets.
  template <class Part>
  using with = std::conditional_t<detail::is_targets<Part>, Attention<Storage, Variant, Part>,
                                  Attention<Storage, Part, TargetList>>;

  Attention() = default;
  explicit Attention(const AttentionOptions& options, const Variant& variant = {})
      : options_(options), variant_(variant) {}

  /// Checks the arguments and chooses how to run. Give the plan to later calls in their options.
  template <class Layout = attention::Dense>
  Result<AttentionPlan> plan(const AnyArray& query, const ScaledArray& key,
                             const ScaledArray& value, const AnyOutput& out,
                             const Layout& layout = {}) const {
    std::optional<AttentionPlan> made;
    TILEWRIGHT_TRY(with_plan({query, key, value, out, options_, Layout::tokens_first}, layout,
                             [&](const Call&, const AttentionPlan& planned, Isa, const Scorer&) {
                               made = planned;
                               return Status();
                             }));
    return std::move(*made);
  }

  /// Why `run` would refuse these arguments, if it would.
  Status can_implement(const auto&... arguments) const { return plan(arguments...).status(); }

  /// On an error, nothing has been written.
  template <class Layout = attention::Dense>
  Status run(const AnyArray& query, const ScaledArray& key, const ScaledArray& value,
             const AnyOutput& out, const Layout& layout = {}) const {
    return with_plan({query, key, value, out, options_, Layout::tokens_first}, layout,
                     [&](const Call& call, const AttentionPlan& planned, Isa isa,
                         const Scorer& scorer) { return launch(call, planned, isa, scorer); });
  }

 private:
  using Scorer = block::detail::Scorer;
  using UsePlan = FunctionRef<Status(const Call&, const AttentionPlan&, Isa, const Scorer&)>;

  template <class Layout>
  Status with_plan(const detail::AttentionArguments& arguments, const Layout& layout,
                   UsePlan use) const {
    TILEWRIGHT_TRY(arguments.check());
    if constexpr (!std::is_void_v<Storage>) {
      if (const DType given = arguments.key.values.dtype(); given != dtype_of<Storage>) {
        return invalid_type("key is ", name_of(given), "; it must be ", name_of(dtype_of<Storage>),
                            ", the composition's type");
      }
    }
    return detail::catching_allocation([&]() -> Status {
      const attention::Sequences sequences = layout.sequences(
          arguments.query.layout(), arguments.key.values.layout(), arguments.out.layout());
      TILEWRIGHT_TRY(sequences.status());
      return with_plan(arguments.call(*sequences), use);
    });
  }

  Status with_plan(const Call& call, UsePlan use) const {
    const Result<Isa> isa = TargetList::choose(options_.context.isa);
    TILEWRIGHT_TRY(isa.status());
    Status status;
    TargetList::dispatch(*isa, [&]<class Target>(Target) {
      const block::detail::VariantScorer<Variant, arch::Plain<Target>> scorer(variant_);
      const bool narrow =
          call.queries.dtype() == DType::bf16 && call.keys.values.dtype() == DType::bf16;
      status = with_plan(call, scorer,
                         narrow ? block::Machine::of<Target, bf16, bf16>(caches(), 1)
                                : block::Machine::of<Target, f32, f32>(caches(), 1),
                         use);
    });
    return status;
  }

  [[gnu::noinline]] Status with_plan(const Call& call, const Scorer& scorer,
                                     const block::Machine& machine, UsePlan use) const {
    if (options_.plan != nullptr) {
      const auto& [schedule, tile, workers] = options_.choice;
      if (schedule != "auto" || tile || workers)
        return invalid_value("plan is given; schedule, tile and workers must then be left to it");
      TILEWRIGHT_TRY(options_.plan->check_serves(call, options_.context));
      return use(call, *options_.plan, machine.isa, scorer);
    }
    auto recipe =
        detail::AttentionPlanner(call, scorer, machine).recipe(options_.choice, options_.context);
    TILEWRIGHT_TRY(recipe.status());
    return use(call, AttentionPlan(std::move(*recipe), call), machine.isa, scorer);
  }

  Status launch(const Call& call, const AttentionPlan& plan, Isa isa, const Scorer& scorer) const {
    const kernel::detail::AttentionRecipe& recipe = plan.recipe_;
    const auto body = [&](const detail::Workers& workers, std::byte* workspace) {
      const kernel::detail::AttentionMemory memory(recipe, workspace);
      std::fill_n(memory.arrivals(), recipe.schedule.shared_slots(), 0);
      kernel::detail::ShareQueue queue(workers.count);
      workers.run([&](int worker, detail::Tracer tracer) {
        TargetList::dispatch(isa, [&]<class Target>(Target) {
          const kernel::detail::AttentionKernel<Storage, Target> kernel(call, recipe, memory,
                                                                        scorer, worker, tracer);
          for (Index share = worker; share < std::ssize(plan.work()); share = queue.claim())
            kernel.run(plan.work().data()[share]);
        });
      });
    };
    return detail::with_workers(
        options_.context, plan.workers(), plan.workspace_bytes(), nullptr,
        [&] { return detail::facts_of(call, recipe, isa); }, body);
  }

  AttentionOptions options_;
  Variant variant_;
};

}  // namespace tilewright
