#pragma once

#include <cmath>

#include "tilewright/block/partition.hpp"

// Pipeline policies: how a block's operands reach the multiplies. Each takes every shape, type and
// stride; they differ in speed.

namespace tilewright::pipeline {

using block::Blocking;
using block::Machine;
using block::Prefetch;
using block::Storage;
using block::Workload;

inline Index knob(const char* name, Index value) {
  const char* s = getenv(name);
  return s ? atol(s) : value;
}

template <class P>
concept Pipeline = requires(const P& policy, const Workload& work, const Machine& machine) {
  { policy.blocking(work, machine) } -> std::same_as<Blocking>;
};

/// For operands that fit in L1 or nearly: no packing, no prefetching, no allocation, and one thread
/// to a product. An operand that the multiply cannot read as it is stored passes through the stack.
struct Small {
  static constexpr std::string_view name = "small";

  static bool suits(const Workload& work, const Machine& machine) {
    const auto [m, n, k] = work.shape;
    const Index limit = machine.caches.l1 / 4;
    return std::max({m, n, k}) <= limit && n * k <= limit &&
           m * n * k <= 24000 * machine.multiply_adds;
  }

  static Blocking blocking(const Workload& work, const Machine& machine) {
    // With these sizes, the scratch memory fits in stack_workspace_bytes.
    constexpr GemmShape stack_block{24, 64, 128};
    const auto [m, n, k] = work.shape;
    const bool in_place = work.b.storage == Storage::rows || work.b.storage == Storage::panels ||
                          (work.b.storage == Storage::columns && m <= 4);
    const bool keeps_no_sums = work.output_holds_sums || (k <= stack_block.k && work.products == 1);
    const GemmShape block{
        keeps_no_sums ? std::max<Index>(m, 1) : stack_block.m,
        in_place && work.output_holds_sums ? std::max<Index>(n, 1) : stack_block.n,
        block::even_piece(k, stack_block.k, tile::panel_width)};
    const int workers = work.batches > 1 ? block::useful_workers(work, machine) : 1;
    return {name, block, stack_block.m, in_place, Prefetch::nothing, workers};
  }
};

/// For too few rows to repay a copy of B: it is streamed from memory once, and decoded in
/// registers.
struct FewRows {
  static constexpr std::string_view name = "few_rows";

  static bool suits(const Workload& work, const Machine& /*machine*/) {
    switch (work.b.storage) {
      case Storage::panels:
        return work.shape.m <= 48;
      case Storage::rows:
        return work.shape.m <= 12;
      case Storage::columns:
        return work.shape.m <= 16 || work.shape.n <= 6;
      default:
        return false;
    }
  }

  static Blocking blocking(const Workload& work, const Machine& machine) {
    // Each step reads long runs of B, whichever way they lie.
    const Storage storage = work.b.storage;
    GemmShape largest = storage == Storage::rows      ? GemmShape{48, 2048, 16}
                        : storage == Storage::columns ? GemmShape{48, 64, 4096}
                                                      : GemmShape{48, 64, 256};
    largest = {knob("MC", largest.m), knob("NC", largest.n), knob("KC", largest.k)};
    const int workers = block::useful_workers(work, machine);
    const GemmShape block = block::partition(work, machine, workers, largest);
    return {name, block, block.m, storage != Storage::scattered, Prefetch(knob("PF", 1)), workers};
  }
};

/// The packed main loop. A panel of B stays in L2 while every row of the block passes it, and the
/// next panel, which may be the next block's, is fetched meanwhile.
struct Preload {
  static constexpr std::string_view name = "preload";

  static Blocking blocking(const Workload& work, const Machine& machine) {
    const Index panel_elements = machine.caches.l2_share() / 2 / element_bytes(machine.operand);
    // A is read once for each panel's width, and the sums read and written once for its depth.
    const Index width =
        std::max(machine.tile_width,
                 round_down(static_cast<Index>(std::sqrt(panel_elements / 2)), machine.tile_width));
    const GemmShape largest{knob("MC", 1024), knob("NC", width),
                            knob("KC", panel_elements / width)};

    const int workers = block::useful_workers(work, machine);
    const GemmShape block = block::partition(work, machine, workers, largest);
    const bool ready = work.b.storage == Storage::panels && work.b.dtype == machine.operand;
    const Index strip_rows = work.a.storage == Storage::columns ? 48 : 2 * machine.tile_rows;
    return {name,   block, knob("SR", strip_rows), bool(knob("IP", ready)), Prefetch(knob("PF", 2)),
            workers};
  }
};

/// Chooses among the others by shape, unless it is told which to use.
struct Auto {
  enum class Choice : std::uint8_t { automatic, small, few_rows, preload };

  Choice choice = Choice::automatic;

  static Result<Auto> parse(std::string_view name) {
    if (name == "auto") return Auto{};
    if (name == Small::name) return Auto{Choice::small};
    if (name == FewRows::name) return Auto{Choice::few_rows};
    if (name == Preload::name) return Auto{Choice::preload};
    return invalid_value("pipeline is '", name, "'; it must be one of auto, ", Small::name, ", ",
                         FewRows::name, ", ", Preload::name);
  }

  Blocking blocking(const Workload& work, const Machine& machine) const {
    const bool automatic = choice == Choice::automatic;
    if (automatic ? Small::suits(work, machine) : choice == Choice::small) {
      return Small::blocking(work, machine);
    }
    if (automatic ? FewRows::suits(work, machine) : choice == Choice::few_rows) {
      return FewRows::blocking(work, machine);
    }
    return Preload::blocking(work, machine);
  }
};

}  // namespace tilewright::pipeline
