#pragma once

#include "tilewright/block/policies.hpp"

// Policies that add one thing to another.

namespace tilewright::pipeline {

/// Workers begin at different K steps, so that they do not all ask for the same lines at once.
template <Pipeline Base = Preload>
struct ShuffleK {
  static constexpr std::string_view name = "shuffle_k";

  /// Cores that share a cache gain from asking for the same lines at once.
  static bool suits(const Workload& /*work*/, const Machine& /*machine*/) { return false; }

  static Blocking blocking(const Workload& work, const Machine& machine) {
    Blocking blocking = Base{}.blocking(work, machine);
    blocking.shuffle_k = true;
    return blocking;
  }
};

/// An operand whose stride aliases in the cache, or that has no contiguous axis, is first copied
/// whole into the workspace with a stride that does not.
template <Pipeline Base = Preload>
struct Padded {
  static constexpr std::string_view name = "padded";

  /// The copies that the loop makes anyway, of one strip or panel, cure the same thing for less.
  static bool suits(const Workload& /*work*/, const Machine& /*machine*/) { return false; }

  static Blocking blocking(const Workload& work, const Machine& machine) {
    const Blocking repacking{.block = {},
                             .repack_a = work.a != work.a.repacked(),
                             .repack_b = work.b != work.b.repacked()};
    Blocking blocking = Base{}.blocking(repacking.seen(work), machine);
    blocking.repack_a = repacking.repack_a;
    blocking.repack_b = repacking.repack_b;
    if (blocking.repack_a && !blocking.transposed) blocking.copy_a = false;
    return blocking;
  }
};

using Auto =
    OneOf<Small, FewRows, ResidentA, Preload, Pingpong, PreloadAsync<>, ShuffleK<>, Padded<>>;

/// Calls `on_finished(place)` once for each block, when all of it has been written. That happens on
/// the worker that wrote it, while others are still at work.
template <class Callback, class Base = Auto>
struct WithCallback : Base {
  explicit WithCallback(const Callback& callback, const Base& base = {})
      : Base(base), on_finished(callback) {}

  Callback on_finished;
};

}  // namespace tilewright::pipeline
