#pragma once

#include "planning/planning.hpp"
#include "recording.hpp"
#include "tilewright/device/launch.hpp"

namespace tilewright::ops::detail {

/// Launches a tile program, or records it. `arrays()` gives its GraphArrays.
Status launch_or_record(const auto& arrays, const auto& schedule, const Tiling& tiling,
                        const auto& body, const LaunchOptions& options) {
  if (recording == nullptr) return launch<Parts>(schedule, tiling, body, options);
  return tilewright::detail::record_launch<Parts>(*recording, arrays(), schedule, tiling, body,
                                                  options);
}

}  // namespace tilewright::ops::detail
