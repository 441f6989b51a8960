#pragma once

#include "tilewright/aicore/block/tiling.hpp"
#include "tilewright/block/modifiers.hpp"

// This file says what each pipeline policy means on a chip. A type that is derived from a policy
// means the same, unless it has a main loop of its own:
//
//   void chip_loop(Core& cube, const Tiling& tiling, std::span<const Block> blocks) const;

namespace tilewright::aicore::detail {

inline Buffering buffering_of(const pipeline::Small& /*policy*/) {
  return {.l1_stages = 1, .l0a_stages = 1, .l0b_stages = 1, .preload_stages = 0};
}

inline Buffering buffering_of(const pipeline::Pingpong& /*policy*/) { return {}; }

inline Buffering buffering_of(const pipeline::Preload& /*policy*/) {
  return {.across_blocks = true};
}

inline Buffering buffering_of(const pipeline::ResidentA& /*policy*/) {
  return {.across_blocks = true, .resident_a = true};
}

template <Index Stages, Index L0A, Index L0B, Index L0C, Index Ahead>
Buffering buffering_of(const pipeline::PreloadAsync<Stages, L0A, L0B, L0C, Ahead>& /*policy*/) {
  return {Stages, L0A, L0B, L0C, Ahead, true};
}

/// This argument makes argument-dependent lookup find the overloads of `buffering_of` that are
/// declared later, so that modifiers can nest in any order.
struct LookupTag {};

template <class P>
auto buffering_of(const P& policy, LookupTag /*tag*/) -> decltype(buffering_of(policy)) {
  return buffering_of(policy);
}

template <class Base>
auto buffering_of(const pipeline::ShuffleK<Base>& /*policy*/, LookupTag tag)
    -> decltype(buffering_of(Base{}, tag)) {
  Buffering buffering = buffering_of(Base{}, tag);
  buffering.shuffle_k = true;
  return buffering;
}

template <class Base>
auto buffering_of(const pipeline::Padded<Base>& /*policy*/, LookupTag tag)
    -> decltype(buffering_of(Base{}, tag)) {
  Buffering buffering = buffering_of(Base{}, tag);
  buffering.padding = true;
  return buffering;
}

/// A pipeline policy that can run on a chip.
template <class P>
concept ChipPolicy = requires(const P& policy) {
  buffering_of(policy, LookupTag{});
};

using OwnLoop = std::function<void(Core&, const Tiling&, std::span<const Block>)>;

/// These are never defined. Their return type is the policy that a modifier wraps.
template <class Base>
Base base_of(const pipeline::ShuffleK<Base>& modifier);
template <class Base>
Base base_of(const pipeline::Padded<Base>& modifier);

/// Returns the `chip_loop` of a policy or of the policy that it wraps, or else an empty function.
template <class P>
OwnLoop own_loop_of(const P& policy) {
  if constexpr (requires(Core & core, const Tiling& tiling) {
                  policy.chip_loop(core, tiling, std::span<const Block>());
                }) {
    return [policy](Core& core, const Tiling& tiling, std::span<const Block> blocks) {
      policy.chip_loop(core, tiling, blocks);
    };
  } else if constexpr (requires { &P::chip_loop; }) {
    static_assert(
        sizeof(P) == 0,
        "chip_loop must be const, and take (Core&, const Tiling&, std::span<const Block>).");
    return {};
  } else if constexpr (requires { base_of(policy); }) {
    return own_loop_of(decltype(base_of(policy)){});
  } else {
    return {};
  }
}

/// A chip policy with its type erased.
class Policy {
 public:
  template <ChipPolicy P>
  explicit Policy(const P& policy)
      : buffering(buffering_of(policy, LookupTag{})),
        own_loop(own_loop_of(policy)),
        name_(P::name) {}

  std::string_view name() const { return name_; }

  Buffering buffering;
  OwnLoop own_loop;  ///< This is empty if the policy uses CubeLoop.

 private:
  std::string_view name_;
};

template <ChipPolicy P>
std::vector<Policy> policies_of(const P& policy) {
  return {Policy(policy)};
}

/// Members that run only on CPUs are left out.
template <class... Members>
std::vector<Policy> policies_of(const pipeline::OneOf<Members...>& /*list*/) requires(
    ChipPolicy<Members> || ...) {
  std::vector<Policy> policies;
  const auto add = [&]<class P>(const P& policy) {
    if constexpr (ChipPolicy<P>) policies.emplace_back(policy);
  };
  (add(Members{}), ...);
  return policies;
}

}  // namespace tilewright::aicore::detail
