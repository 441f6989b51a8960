#pragma once

#include "tilewright/ops/weights.hpp"

namespace tilewright::ops::detail {

/// [n, k] weights of a quantised format, to plan for and to time. Their values are all alike.
Result<Weights> sample_weights(std::string_view format, Index n, Index k, const Context& context);

}  // namespace tilewright::ops::detail
