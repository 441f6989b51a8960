#pragma once

#include <array>

#include "tilewright/block/blocking.hpp"
#include "tilewright/core/named.hpp"

// A pipeline policy says how a block's operands reach the multiplies. Every policy accepts any
// shape, type, stride and schedule; they differ only in speed.

namespace tilewright::pipeline {

using block::Blocking;
using block::Machine;
using block::Staging;
using block::Storage;
using block::Workload;

/// A policy may also have `suits(work, machine)`, which says where the planner should consider it.
template <class P>
concept Pipeline = requires(const P& policy, const Workload& work, const Machine& machine) {
  { P::name } -> std::convertible_to<std::string_view>;
  { policy.blocking(work, machine) } -> std::same_as<Blocking>;
};

namespace detail {

/// A borrowed policy of any type, so that the planner is compiled once for them all.
class AnyPipeline {
 public:
  template <Pipeline P>
  constexpr explicit AnyPipeline(const P& policy)
      : policy_(&policy),
        name_(P::name),
        suits_([](const void* self, const Workload& work, const Machine& machine) {
          return call_suits(*static_cast<const P*>(self), work, machine);
        }),
        blocking_([](const void* self, const Workload& work, const Machine& machine) {
          return static_cast<const P*>(self)->blocking(work, machine);
        }) {}

  std::string_view name() const { return name_; }

  bool suits(const Workload& work, const Machine& machine) const {
    return suits_(policy_, work, machine);
  }

  Blocking blocking(const Workload& work, const Machine& machine) const {
    return blocking_(policy_, work, machine);
  }

 private:
  template <class P>
  static bool call_suits(const P& policy, const Workload& work, const Machine& machine) {
    if constexpr (requires { P::on_request; }) return false;
    if constexpr (requires { policy.suits(work, machine); }) return policy.suits(work, machine);
    return true;
  }

  const void* policy_;
  std::string_view name_;
  bool (*suits_)(const void*, const Workload&, const Machine&);
  Blocking (*blocking_)(const void*, const Workload&, const Machine&);
};

}  // namespace detail

/// Lets the planner, or a Choice, pick one of these. Where none suits, the first is used.
template <Pipeline... Policies>
struct OneOf {
  static_assert(tilewright::detail::have_distinct_names<Policies...>,
                "The policies of a OneOf need different names.");

  static constexpr std::array<detail::AnyPipeline, sizeof...(Policies)> pipelines{
      detail::AnyPipeline(tilewright::detail::default_part<Policies>)...};
};

}  // namespace tilewright::pipeline
