#pragma once

#include "tilewright/attention/program.hpp"

namespace tilewright::attention::detail {

/// What a graph must know of a call of attention, whatever its variant and layout.
struct Recording {
  Call call;  ///< Without its sequences.
  const AttentionOptions& options;
  GraphArrays indices;  ///< The layout's lists. If it has none, the call is planned only once.
  bool may_share;       ///< Whether nothing but these members decides its plan.

  /// Checks the lists as they now are, and calls its argument with their recipe.
  std::function<Status(UseRecipe)> with_recipe;

  std::function<void(FunctionRef<void(const Scorer&)>)> with_scorer;

  /// Whether the two calls always have the same plan, as the layers of a model do.
  bool shares_plan_with(const Recording& other) const {
    const auto traits = [](const Recording& own) {
      const Context& context = own.options.context;
      const Call& call = own.call;
      return std::tuple(own.options.choice, own.options.tuning, context.executor, context.isa,
                        context.batch_invariant, call.align, call.window.left, call.window.right,
                        call.keys.scales.has_value(), call.values.scales.has_value());
    };
    const auto arrays = [](const Call& own) {
      return std::array<AnyArray, 4>{own.queries, own.keys.values, own.values.values, own.out};
    };
    const auto alike = [](const AnyArray& x, const AnyArray& y) {
      return tilewright::detail::same_shape(x.layout(), y.layout()) &&
             tilewright::detail::same_elements(x, {x.data(), y.dtype(), y.layout()});
    };
    return may_share && other.may_share && options.plan == nullptr &&
           other.options.plan == nullptr && traits(*this) == traits(other) &&
           same_reads(indices, other.indices) &&
           std::ranges::equal(arrays(call), arrays(other.call), alike);
  }
};

/// The plan of one or more recorded calls. It follows the lengths, and so is made again before each
/// replay.
template <class Storage, class TargetList>
struct StepPlan {
  const Recording& first;
  bool is_in_use = false;  ///< It is false if the first call was refused.
  std::vector<Sequence> sequences{};
  Recipe recipe{};
  std::optional<tilewright::detail::PlannedLaunch<tilewright::detail::PartsOf<TargetList>>>
      launch{};

  Status update() {
    launch.reset();
    return first.with_recipe([&](const Call& call, const Recipe& made, const Scorer& scorer) {
      sequences.assign(call.sequences.begin(), call.sequences.end());
      recipe = made;
      if (recipe.workers == 0) return Status();
      auto planned = tilewright::detail::keep_launch<TargetList>(
          recipe.schedule, recipe.tiling, body_of<Storage>(call, recipe, scorer),
          options_of(call, recipe, first.options.context));
      if (planned.ok()) launch.emplace(std::move(*planned));
      return planned.status();
    });
  }
};

/// Attention in a graph. It has a fixed number of tasks, among which each plan's workers are
/// spread.
template <class Storage, class TargetList>
class Node final : public tilewright::detail::GraphNode {
  using Plan = StepPlan<Storage, TargetList>;

 public:
  /// Adds a call that also uses `arrays` to a graph.
  static Status record(Graph& graph, Recording given, GraphArrays arrays) {
    if (graph.writes(given.indices))
      return invalid_value("the graph writes attention's lengths or tables; only its caller may");
    const Result<int> threads = given.options.context.resolved_threads();
    TILEWRIGHT_TRY(threads.status());
    const Recording& own = graph.keep(std::move(given));
    Plan* plan = graph.find_kept<Plan>(
        [&](const Plan& other) { return other.is_in_use && own.shares_plan_with(other.first); });
    if (plan == nullptr) {
      plan = &graph.keep(Plan{own});
      TILEWRIGHT_TRY(plan->update());
      plan->is_in_use = true;
      if (own.indices.has_reads()) graph.add_planning([plan] { return plan->update(); });
    }
    const Call& call = own.call;
    arrays.read(call.queries, call.keys.values, call.keys.scales, call.values.values,
                call.values.scales, call.sinks);
    graph.add(std::move(arrays.write(call.out, call.lse)), graph.make<Node>(own, *plan, *threads));
    return {};
  }

  Node(const Recording& recording, const Plan& plan, int tasks)
      : recording_(recording), plan_(plan), tasks_(tasks) {}

  tilewright::detail::NodeNeeds needs() const override {
    using tilewright::detail::NodeNeeds;
    NodeNeeds own = plan_.launch ? NodeNeeds::of(plan_.launch->memory()) : NodeNeeds{};
    own.tasks = {tasks_};
    own.varies = true;
    return own;
  }

  void run(int /*stage*/, int task, const tilewright::detail::TaskMemory& memory,
           tilewright::detail::Tracer tracer) override {
    if (!plan_.launch) return;
    const Range own = tasks_of(task, tasks_, plan_.launch->memory().workers());
    if (own.size == 0) return;
    Call call = recording_.call;
    call.sequences = plan_.sequences;
    recording_.with_scorer([&](const Scorer& scorer) {
      for (auto worker = static_cast<int>(own.begin); worker < own.end(); ++worker)
        plan_.launch->run_worker(worker, memory, tracer,
                                 body_of<Storage>(call, plan_.recipe, scorer));
    });
  }

 private:
  const Recording& recording_;
  const Plan& plan_;
  int tasks_;
};

}  // namespace tilewright::attention::detail
