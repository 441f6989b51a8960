#pragma once

#include "tilewright/device/gemm_jobs.hpp"
#include "tilewright/device/planner/planner.hpp"

namespace tilewright {
namespace detail {

inline Status refuse_target(const kernel::detail::GemmRecipe& recipe) {
  return invalid_value("the plan is for ", recipe.chip.empty() ? name_of(recipe.isa) : recipe.chip,
                       "; it must be for one of this composition's targets");
}

}  // namespace detail

/// How a GEMM will run. It does not refer to the operands, so it serves any of the same shapes,
/// types and contiguous axes, from any thread. The same inputs and plan give the same bits.
class GemmPlan {
 public:
  /// Use `Gemm::plan` to make one.
  explicit GemmPlan(const kernel::detail::GemmRecipe& recipe)
      : job_(recipe), memory_({&job_, 1}, recipe.workers()) {}

  Isa isa() const { return recipe().isa; }
  std::string_view chip() const { return recipe().chip; }  ///< Empty for a CPU.
  std::string_view pipeline() const { return recipe().pipeline; }
  std::string_view schedule() const { return recipe().schedule; }
  GemmShape block() const { return recipe().blocking.output_block(); }
  const schedule::Grid& grid() const { return recipe().grid; }
  int workers() const { return memory_.workers(); }

  /// All the memory that a run needs.
  Index workspace_bytes() const { return memory_.bytes(); }

  /// The part of it that the schedule needs, for the sums of blocks that are cut along K.
  Index partial_sum_bytes() const {
    return recipe().slot_bytes(recipe().outline.shared_slots + workers() * recipe().own_slots());
  }

  /// Returns the Choice that reproduces this plan for the same operands.
  Choice choice() const {
    return {pipeline(),     schedule(),     block(),
            grid().swizzle, grid().workers, recipe().blocking.stages};
  }

 private:
  template <class A, class B, class D, class Parts>
  friend class Gemm;

  const kernel::detail::GemmRecipe& recipe() const { return job_.recipe; }

  Status check_serves(block::Workload work, detail::Schedules schedules) const {
    const block::Workload& planned = recipe().work;
    work.a.aliased = planned.a.aliased;  // A plan is correct for any stride, if not as fast.
    work.b.aliased = planned.b.aliased;
    if (work.rounds_weights()) work.a.dtype = DType::bf16;
    if (work.batch_invariant != planned.batch_invariant) {
      return invalid_value("the plan was made with batch-invariant mode ",
                           planned.batch_invariant ? "on" : "off", "; it must be so now");
    }
    if (work.fast_math != planned.fast_math) {
      return invalid_value("the plan was made with fast maths on; it must be so now");
    }
    if (work != planned) {
      const auto [m, n, k] = planned.shape;
      return invalid_value(
          "the plan is for ", planned.batches, " product(s) of ", m, "x", n, "x", k,
          "; the operands must have the shapes, types and contiguous axes, and the "
          "epilogue the kind, that it was made with");
    }
    const auto number = static_cast<std::size_t>(recipe().schedule_number);
    if (number >= schedules.size() || schedules[number].name() != schedule() ||
        schedules[number].outline(grid()) != recipe().outline) {
      return invalid_value("the plan is for schedule '", schedule(),
                           "'; it must be run by a composition with the same schedules");
    }
    return {};
  }

  detail::GemmJob job_;
  detail::GemmMemory memory_;
};

}  // namespace tilewright
