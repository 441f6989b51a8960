#pragma once

#include "tilewright/device/gemm_jobs.hpp"
#include "tilewright/ops/explain.hpp"

// The code that explanations for a CPU and for a chip share.

namespace tilewright::ops::detail {

struct ItemWork {
  double end_cycle;
  double work;  ///< The amount of work, from which the balance is computed.
};

/// Returns the ItemWork for a worker, an item and the cycle at which the worker begins it.
using WorkOf = FunctionRef<ItemWork(Index, const schedule::WorkItem&, double)>;

using kernel::detail::Dealing;

/// Fills in the work, the balance and the cycles. Workers begin at `first_cycle`. Without a
/// `dealing`, shares differ in size and are taken over, so each goes to the first free worker.
Status list_work(const schedule::detail::AnySchedule& schedule, const schedule::Grid& grid,
                 std::optional<Dealing> dealing, double first_cycle, WorkOf work_of,
                 WorkDivision& division);

/// Returns the cycle at which a worker ends an item, given the cycle at which it begins.
using ItemEnd = FunctionRef<double(Index, const schedule::WorkItem&, double)>;

/// Fills in the same fields for a product, and also its arithmetic intensity.
Status list_work(const kernel::detail::GemmRecipe& recipe,
                 const schedule::detail::AnySchedule& schedule, double first_cycle, ItemEnd end_of,
                 Explanation& explanation);

/// Why the plan has its pipeline and its schedule, from the alternatives.
std::string reason_for_parts(const Choice& asked, const Explanation& explanation);

}  // namespace tilewright::ops::detail
