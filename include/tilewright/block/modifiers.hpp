#pragma once

#include "tilewright/block/policies.hpp"

// Pipeline policies that wrap another policy and add one feature.

namespace tilewright::pipeline {

/// Workers begin at different K steps, so that they do not all ask for the same lines at once.
template <Pipeline Base = Preload>
struct ShuffleK {
  static constexpr std::string_view name = "shuffle_k";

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

  static Blocking blocking(const Workload& work, const Machine& machine) {
    const Blocking repacking{.block = {},
                             .repack_a = !work.encoding && work.a != work.a.repacked(),
                             .repack_b = work.b != work.b.repacked()};
    Blocking blocking = Base{}.blocking(block::detail::loop_workload(repacking, work), machine);
    blocking.repack_a = repacking.repack_a;
    blocking.repack_b = repacking.repack_b;
    if (blocking.repack_a && !blocking.transposed) blocking.copy_a = false;
    return blocking;
  }
};

/// The default policies. The last four run only on request, as they have not been measured to win.
/// Pingpong packs and multiplies on the same core; PreloadAsync would need more workers than B has
/// panels; ShuffleK stops cores that share a cache from reading the same lines at once; and the
/// loop's own copies avoid aliasing more cheaply than Padded does.
using Auto = OneOf<Small, FewRows, ResidentA, Preload, Decode, OnRequest<Pingpong>,
                   OnRequest<PreloadAsync<>>, OnRequest<ShuffleK<>>, OnRequest<Padded<>>>;

/// Calls `on_finished(place)` once for each block, when all of it has been written. That happens on
/// the worker that wrote it, while others are still at work.
template <class Callback, class Base = Auto>
struct WithCallback : Base {
  explicit WithCallback(const Callback& callback, const Base& base = {})
      : Base(base), on_finished(callback) {}

  Callback on_finished;
};

namespace detail {

/// The part of a policy on which its plans depend.
template <class P>
struct Planned {
  using Type = P;
};

template <class Callback, class Base>
struct Planned<WithCallback<Callback, Base>> : Planned<Base> {};

}  // namespace detail

}  // namespace tilewright::pipeline
