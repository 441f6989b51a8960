#pragma once

#include "tilewright/block/quantized_source.hpp"
#include "tilewright/device/call_facts.hpp"
#include "tilewright/device/tuning.hpp"
#include "tilewright/kernel/item.hpp"
#include "tilewright/runtime/context.hpp"

namespace tilewright {

/// How a tile program runs. Nothing here changes its result by more than rounding, but
/// `activations`. Everything is borrowed.
struct LaunchOptions {
  Context context{};

  /// The name of one of the launch's schedules.
  std::string_view schedule = "auto";

  /// How many workers to plan for. They need not be the executor's number.
  std::optional<Index> workers{};

  /// It is used if `schedule` and `workers` are left open.
  const Tuning* tuning = nullptr;

  /// What floats become in products with quantised weights.
  ActivationFormat activations = ActivationFormat::automatic;

  /// What traces and tuning files call the launch. Its shape and batches are by default the
  /// tiling's.
  ProgramKind kind{};

  /// If there are any, the body is asked only about these shares, and only for the sizes of its
  /// memory and products. That is much quicker, but other mistakes in the body are not found before
  /// it runs. Among them must be the whole block that needs the most memory, and likewise the
  /// piece of a split one.
  std::span<const Index> samples{};

  /// Corrects what a trace says of the call. It is called only if there is a trace.
  std::optional<FunctionRef<void(detail::CallFacts&)>> annotate{};
};

/// What a launch has decided, and what it has learnt by asking the body.
struct LaunchPlan {
  Tiling tiling;  ///< With the blocks that were chosen.
  std::string_view schedule{};
  int workers = 0;

  /// Whether one thread calls the body, and all the workers share each of its products.
  bool shares_products = false;

  Index workspace_bytes = 0;
  Index partial_result_bytes = 0;  ///< The part of that which holds the states of split blocks.

  // These count only the items that the body was asked about.
  double operations = 0;  ///< Twice the multiply-adds of its products and solves.
  double bytes = 0;       ///< Of the weights that it reads, each once, and of what it stores.
};

}  // namespace tilewright
