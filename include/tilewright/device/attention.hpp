#pragma once

#include "tilewright/attention/node.hpp"
#include "tilewright/attention/plan.hpp"

namespace tilewright {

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
  static_assert(!detail::ChipTag<Variant>, "Only Gemm, GroupedGemm and launch take a chip.");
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
    const detail::AttentionArguments arguments{query, key,      value,
                                               out,   options_, Layout::tokens_first};
    return with_recipe(arguments, layout,
                       [&](const Call& call, const Recipe& recipe, const Scorer& scorer) {
                         TILEWRIGHT_TRY(arguments.check_indices());
                         return process(call, recipe, scorer, true).status();
                       });
  }

  /// Adds to `graph` what `run` would do. The layout's lists are read in each replay. `arrays` are
  /// those that the variant reads; by default, any but the plain one may read anything.
  template <class Layout = attention::Dense>
  Status record(Graph& graph, const AnyArray& query, const ScaledArray& key,
                const ScaledArray& value, const AnyOutput& out, const Layout& layout = {},
                GraphArrays arrays = is_plain ? GraphArrays() : GraphArrays::unknown()) const {
    Attention& own = graph.keep(*this);
    own.options_.context = options_.context.settled();
    own.options_.choice = detail::kept_choice(graph, options_.choice);
    if (options_.plan != nullptr) own.options_.plan = &graph.keep(*options_.plan);
    const auto& arguments = graph.keep(
        detail::AttentionArguments{query, key, value, out, own.options_, Layout::tokens_first});
    TILEWRIGHT_TRY(arguments.check());
    const Result<Isa> isa = TargetList::choose(options_.context.isa);
    TILEWRIGHT_TRY(isa.status());

    if (const auto selection = arguments.selection()) {
      if (options_.key_indices) {
        TILEWRIGHT_TRY(graph.add_check(GraphArrays().read(selection->memory()),
                                       [&arguments] { return arguments.check_indices(); }));
      }
      arrays.read(selection->memory());
    }

    GraphArrays indices;
    if constexpr (requires { layout.indices(); }) indices = layout.indices();
    // Of a variant's hooks, only `keys` can change a plan.
    const bool shares_plans = !attention::detail::HasKeys<Variant> && !arguments.selection() &&
                              (indices.has_reads() || std::is_empty_v<Layout>);
    return attention::detail::Node<Storage, TargetList>::record(
        graph,
        {arguments.call({}), own.options_, std::move(indices), shares_plans,
         [&own, &arguments, layout](UseRecipe use) {
           return own.with_recipe(arguments, layout, use);
         },
         [&own, isa = *isa](FunctionRef<void(const Scorer&)> use) {
           TargetList::dispatch(isa, [&]<class Target>(Target) { use(own.scorer_on(Target{})); });
         }},
        std::move(arrays));
  }

 private:
  using UseRecipe = attention::detail::UseRecipe;

  static constexpr bool is_plain = std::same_as<Variant, attention::Plain>;

  template <class Target>
  auto scorer_on(Target /*target*/) const {
    return attention::detail::VariantScorer<Variant, arch::Plain<Target>>(variant_);
  }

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
      const auto scorer = scorer_on(Target{});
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
