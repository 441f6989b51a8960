#pragma once

#include "tilewright/ops/aicore.hpp"

namespace tilewright::ops::aicore::detail {

/// Plans a product, and returns how it would run, with an empty report.
Result<Run> resolve(const Problem& problem, const Settings& settings);

}  // namespace tilewright::ops::aicore::detail
