#pragma once

#include "tilewright/device/tuning.hpp"
#include "tilewright/runtime/context.hpp"

namespace tilewright {
namespace aicore {
struct Options;
}

/// How a product runs. It changes the speed, and the result only by rounding.
struct GemmOptions {
  Context context{};
  Choice choice{};

  /// Borrowed. It is used if `choice` leaves everything open. For a ready operator, null means the
  /// process's: see `ops::use_tuning`.
  const Tuning* tuning = nullptr;

  /// Borrowed options for a chip of tilewright/aicore.hpp. A CPU ignores them.
  const aicore::Options* on_chip = nullptr;
};

}  // namespace tilewright
