#pragma once

#include "tilewright/device/context.hpp"
#include "tilewright/device/tuning.hpp"

namespace tilewright {

/// How a product runs. It changes the speed, and the result only by rounding.
struct GemmOptions {
  Context context{};
  Choice choice{};

  /// Borrowed. It is used if `choice` leaves everything open. For a ready operator, null means the
  /// process's: see `ops::use_tuning`.
  const Tuning* tuning = nullptr;
};

}  // namespace tilewright
