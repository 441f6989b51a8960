#pragma once

#include "tilewright/attention/block.hpp"
#include "tilewright/attention/facts.hpp"
#include "tilewright/attention/plan.hpp"

namespace tilewright {
namespace attention::detail {

/// Plans the launch, runs it if `runs`, and returns the size of the workspace. It does not depend
/// on the variant, and so is compiled once for them all.
template <class Storage, class TargetList>
Result<Index> process(const Call& call, const Recipe& recipe, const Scorer& scorer,
                      const Context& context, bool runs) {
  if (recipe.workers == 0) return 0;
  const auto body = [&]<class Worker>(Worker& worker, const Item& item) {
    Block<Storage, Worker>(call, recipe.blocking, scorer, worker, item).run();
  };
  const bool splits = recipe.schedule.outline({}).shared_slots > 0;
  const auto annotate = [&](tilewright::detail::CallFacts& facts) { describe(call, facts); };
  const Result<LaunchPlan> plan = tilewright::detail::process_launch<TargetList>(
      recipe.schedule, recipe.tiling, body,
      {.context = context,
       .workers = recipe.workers,
       .kind = recipe.kind(call),
       .samples = std::span(recipe.samples).first(splits ? 2 : 1),
       .annotate = annotate,
       .source = recipe.source},
      runs);
  TILEWRIGHT_TRY(plan.status());
  return plan->workspace_bytes;
}

}  // namespace attention::detail

/// out = softmax(variant(scale × query × keyᵀ)) × value, a tile at a time. Sums are f32. If all
/// three are bf16 and the target has a bf16 atom, the softmax's weights are rounded to bf16 for it.
///
/// The layout, which is attention::Dense, Varlen or Paged, says what shapes the arrays have. Any
/// strides will do. Each key head serves an equal number of consecutive query heads. A row that
/// sees no key is zero, and a key that it does not see has no effect on it.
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
  using Call = attention::detail::Call;
  using Recipe = attention::detail::Recipe;
  using Scorer = attention::detail::Scorer;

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
    const auto keep = [&](const Call& call, const Recipe& recipe, const Scorer& scorer) {
      const Result<Index> bytes = process(call, recipe, scorer, false);
      if (bytes.ok()) made = AttentionPlan(recipe, call, *bytes);
      return bytes.status();
    };
    TILEWRIGHT_TRY(
        with_recipe({query, key, value, out, options_, Layout::tokens_first}, layout, keep));
    return std::move(*made);
  }

  /// Returns the error with which `run` would refuse these arguments, if any.
  Status can_implement(const auto&... arguments) const { return plan(arguments...).status(); }

  /// Computes attention into `out`. On an error, nothing has been written.
  template <class Layout = attention::Dense>
  Status run(const AnyArray& query, const ScaledArray& key, const ScaledArray& value,
             const AnyOutput& out, const Layout& layout = {}) const {
    return with_recipe({query, key, value, out, options_, Layout::tokens_first}, layout,
                       [&](const Call& call, const Recipe& recipe, const Scorer& scorer) {
                         return process(call, recipe, scorer, true).status();
                       });
  }

 private:
  using UseRecipe = FunctionRef<Status(const Call&, const Recipe&, const Scorer&)>;

  template <class Layout>
  Status with_recipe(const detail::AttentionArguments& arguments, const Layout& layout,
                     UseRecipe use) const {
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
      return with_recipe(arguments.call(*sequences), use);
    });
  }

  Status with_recipe(const Call& call, UseRecipe use) const {
    const Result<Isa> isa = TargetList::choose(options_.context.isa);
    TILEWRIGHT_TRY(isa.status());
    Status status;
    TargetList::dispatch(*isa, [&]<class Target>(Target) {
      const attention::detail::VariantScorer<Variant, arch::Plain<Target>> scorer(variant_);
      const bool narrow =
          call.queries.dtype() == DType::bf16 && call.keys.values.dtype() == DType::bf16;
      status = with_recipe(call, scorer,
                           narrow ? block::Machine::of<Target, bf16, bf16>(caches(), 1)
                                  : block::Machine::of<Target, f32, f32>(caches(), 1),
                           use);
    });
    return status;
  }

  [[gnu::noinline]] Status with_recipe(const Call& call, const Scorer& scorer,
                                       const block::Machine& machine, UseRecipe use) const {
    if (options_.plan != nullptr) {
      const auto& [schedule, tile, workers] = options_.choice;
      if (schedule != "auto" || tile || workers)
        return invalid_value("plan is given; schedule, tile and workers must then be left to it");
      TILEWRIGHT_TRY(options_.plan->check_serves(call, options_.context));
      return use(call, options_.plan->recipe_, scorer);
    }
    const Result<Recipe> recipe =
        attention::detail::Planner(call, scorer, machine).recipe(options_);
    TILEWRIGHT_TRY(recipe.status());
    return use(call, *recipe, scorer);
  }

  Result<Index> process(const Call& call, const Recipe& recipe, const Scorer& scorer,
                        bool runs) const {
    return attention::detail::process<Storage, TargetList>(call, recipe, scorer, options_.context,
                                                           runs);
  }

  AttentionOptions options_;
  Variant variant_;
};

}  // namespace tilewright
