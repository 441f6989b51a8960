#pragma once

#include "tilewright/ops/explain.hpp"

// What the explanations for a CPU and for a chip share.

namespace tilewright::ops::detail {

/// The cycle at which a worker ends an item that it begins at another.
using ItemEnd = FunctionRef<double(Index, const schedule::WorkItem&, double)>;

/// Fills in the work, the balance, the intensity and the cycles. Workers begin at `first_cycle`.
Status list_work(const kernel::detail::GemmRecipe& recipe,
                 const schedule::detail::AnySchedule& schedule, double first_cycle, ItemEnd end_of,
                 Explanation& explanation);

/// Why the plan has its pipeline and its schedule, from the alternatives.
std::string reason_for_parts(const Choice& asked, const Explanation& explanation);

}  // namespace tilewright::ops::detail
