#pragma once

#include "tilewright/arch/targets.hpp"
#include "tilewright/block/pipeline.hpp"
#include "tilewright/schedule/data_parallel.hpp"

namespace tilewright::detail {

template <class T>
inline constexpr bool is_targets = false;
template <class... Members>
inline constexpr bool is_targets<Targets<Members...>> = true;

/// The parts of an operator. `With<Part>` replaces the one of Part's kind.
template <class P = pipeline::Auto, class S = schedule::DataParallel<>, class T = AllTargets>
struct Composition {
  using Pipeline = P;
  using Schedule = S;
  using TargetList = T;

  template <class Part>
  struct With {
    static_assert(pipeline::Pipeline<Part> || schedule::Schedule<Part> || is_targets<Part>,
                  "with<Part> takes a pipeline policy, a schedule or a tw::Targets<...> list.");
    using Type = Composition<std::conditional_t<pipeline::Pipeline<Part>, Part, P>,
                             std::conditional_t<schedule::Schedule<Part>, Part, S>,
                             std::conditional_t<is_targets<Part>, Part, T>>;
  };
};

}  // namespace tilewright::detail
