#pragma once

#include "tilewright/block/quantized_source.hpp"
#include "tilewright/device/call_facts.hpp"
#include "tilewright/device/options.hpp"
#include "tilewright/kernel/item.hpp"
#include "tilewright/runtime/context.hpp"

namespace tilewright {
namespace detail {

/// Who made a launch's choices.
struct ChoiceSource {
  bool is_open = false;              ///< Whether the user forced none of them.
  const Tuning::Row* row = nullptr;  ///< The tuned row that was followed, if any.
};

}  // namespace detail

/// How a tile program runs. Only `activations` changes its result by more than rounding. Everything
/// is borrowed.
struct LaunchOptions {
  Context context{};

  /// The name of one of the launch's schedules.
  std::string_view schedule = "auto";

  /// How many workers to plan for. They need not be the executor's number.
  std::optional<Index> workers{};

  /// Tuned choices, which are used if `schedule` and `workers` are left open.
  const Tuning* tuning = nullptr;

  /// The format that float activations take in products with quantised weights.
  ActivationFormat activations = ActivationFormat::automatic;

  /// What traces and tuning files call the launch. Its shape and batches are by default the
  /// tiling's.
  ProgramKind kind{};

  /// If this is not empty, planning calls the body only for these shares, and only to size its
  /// memory and products. That is much quicker, but other mistakes in the body are not found before
  /// it runs. They must include the whole block that needs the most memory, and the piece of a
  /// split block that does.
  std::span<const Index> samples{};

  /// Corrects what a trace says of the call. It is called only if there is a trace.
  std::optional<FunctionRef<void(detail::CallFacts&)>> annotate{};

  /// An operator that settles `workers` for itself says here how, for `explain_call`.
  detail::ChoiceSource source{};

  /// Whether each worker is dealt consecutive shares, as suits slices of packed weights.
  bool deals_ranges = false;

  /// Options for a chip of tilewright/aicore.hpp. A CPU ignores them.
  const aicore::Options* on_chip = nullptr;
};

/// What a launch has decided, and what it has learnt by asking the body.
struct LaunchPlan {
  Tiling tiling;  ///< The tiling, with the block sizes that were chosen.
  std::string_view schedule{};
  int workers = 0;

  /// Whether one thread calls the body, and all the workers share each of its products.
  bool shares_products = false;

  Index workspace_bytes = 0;
  Index partial_result_bytes = 0;  ///< The part of the workspace for the states of split blocks.

  // These count only the items that the body was asked about.
  double operations = 0;  ///< Twice the multiply-adds of its products and solves.
  double bytes = 0;       ///< The weights that it reads, each once, and what it stores.
};

}  // namespace tilewright
