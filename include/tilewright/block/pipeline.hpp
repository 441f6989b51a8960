#pragma once

#include "tilewright/block/partition.hpp"

// Pipeline policies: how a block's operands reach the multiplies. Each takes every shape, type and
// stride; they differ in speed. `suits` says where a policy is the fastest.

namespace tilewright::pipeline {

using block::Blocking;
using block::Machine;
using block::Staging;
using block::Storage;
using block::Workload;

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
    const Index limit = machine.caches.l1 / bytes_of<f32>;
    return std::max({m, n, k}) <= limit && n * k <= limit &&
           m * n * k <= 2 * detail::cycles_worth_a_worker * 2 * machine.multiply_adds;
  }

  static Blocking blocking(const Workload& work, const Machine& machine) {
    // With these sizes, the scratch memory fits in stack_workspace_bytes.
    constexpr GemmShape stack_block{24, 64, 128};
    const auto [m, n, k] = work.shape;
    const bool in_place = work.b.storage == Storage::rows || work.b.storage == Storage::panels ||
                          (work.b.storage == Storage::columns && m <= 4);
    const bool one_strip = work.output_holds_sums && work.a.storage == Storage::rows &&
                           work.a.dtype == DType::f32 && work.b.dtype == DType::f32;
    const bool keeps_no_sums = work.output_holds_sums || (k <= stack_block.k && work.products == 1);
    const GemmShape block{
        keeps_no_sums ? std::max<Index>(m, 1) : stack_block.m,
        in_place && work.output_holds_sums ? std::max<Index>(n, 1) : stack_block.n,
        detail::even_piece(k, stack_block.k, tile::panel_width)};
    return {.pipeline = name,
            .block = block,
            .strip_rows = one_strip ? block.m : stack_block.m,
            .staging = in_place ? Staging::in_place : Staging::one_buffer,
            .workers = work.batches > 1 ? detail::useful_workers(work, machine) : 1};
  }
};

/// For too few rows to repay a copy of B: it is streamed from memory in long runs, and decoded in
/// registers.
struct FewRows {
  static constexpr std::string_view name = "few_rows";

  static bool suits(const Workload& work, const Machine& machine) {
    const auto [m, n, k] = work.shape;
    switch (work.b.storage) {
      case Storage::panels:
        return m <= 2 * most_rows;
      case Storage::rows:
        return m <= 12 || (is_narrow(work) && m <= 2 * most_rows && machine.operand == DType::f32);
      case Storage::columns:
        return m < 16 || n <= 6;
      default:
        return false;
    }
  }

  static Blocking blocking(const Workload& work, const Machine& machine) {
    const auto [m, n, k] = work.shape;
    const int workers = detail::useful_workers(work, machine);
    const GemmShape block = detail::partition(work, machine, workers, largest_block(work, machine));
    const Storage storage = work.b.storage;
    // One pass over B reads it at an even pace, and the hardware prefetches that better than we do.
    const bool even_pace = storage == Storage::columns || m <= (storage == Storage::rows ? 2 : 1);
    return {.pipeline = name,
            .block = block,
            .strip_rows = block.m,
            .staging = storage == Storage::scattered ? Staging::one_buffer : Staging::in_place,
            .prefetch = !even_pace && detail::outgrows_l2(work, machine),
            .workers = workers,
            .copy_a = m > machine.tile_rows && block.k == k && n >= 1024};
  }

 private:
  static constexpr Index most_rows = 66;

  /// Rows so short that B is nearly as compact as a packed one.
  static bool is_narrow(const Workload& work) { return work.shape.n <= 128; }

  static GemmShape largest_block(const Workload& work, const Machine& machine) {
    const auto [m, n, k] = work.shape;
    if (work.b.storage == Storage::scattered) return {most_rows, 64, 512};
    if (work.b.storage == Storage::rows) {
      if (is_narrow(work)) return {most_rows, 128, 1024};
      // Each row is a stream, and long ones may all fall in the same cache sets.
      return m <= 2 ? GemmShape{most_rows, 4096, 4} : GemmShape{most_rows, 2048, 16};
    }
    // All of K if a panel of it fits in L2, so that the sums are finished in registers and A is
    // copied once. Otherwise blocks are wide, to share the copies of A.
    const Index deepest = machine.caches.l2_share() / (tile::panel_width * bytes_of<f32>);
    if (k > deepest) return {most_rows, 128, m <= 2 ? deepest : 512};

    // A block is large enough to hide the cost of claiming it, and fills the widest register tile.
    const Index bytes = work.b.storage == Storage::columns ? 512 << 10 : 64 << 10;
    const Index columns = ceil_div(bytes, std::max<Index>(k, 1) * element_bytes(work.b.dtype));
    const Index granule = std::max<Index>(machine.tile_width, m == 1 ? 64 : m == 2 ? 32 : 16);
    return {most_rows, std::min<Index>(round_up(columns, granule), 256), deepest};
  }
};

/// For a B that is [N, K] in memory, and a moderate number of rows. The operands change places: A
/// is packed and stays in cache, and B streams past it from where it lies, never transposed.
struct ResidentA {
  static constexpr std::string_view name = "resident_a";

  static bool suits(const Workload& work, const Machine& /*machine*/) {
    return can_transpose(work) && work.shape.m <= 192 && work.shape.n > 2 * work.shape.m;
  }

  static Blocking blocking(const Workload& work, const Machine& machine) {
    if (!can_transpose(work)) {
      Blocking streaming = FewRows::blocking(work, machine);
      streaming.pipeline = name;
      return streaming;
    }
    const Index width =
        std::min<Index>(round_up(std::max<Index>(work.shape.m, 1), tile::panel_width), 128);
    const Index depth = detail::panel_elements(machine) / width;
    const int workers = detail::useful_workers(work, machine);
    return {
        .pipeline = name,
        .block = detail::partition(work.transposed(), machine, workers,
                                   {detail::most_block_rows, width, std::min<Index>(depth, 4096)}),
        .strip_rows = machine.tile_rows,
        .staging = Staging::one_buffer,
        .workers = workers,
        .transposed = true};
  }

 private:
  static bool can_transpose(const Workload& work) {
    return work.b.storage == Storage::columns && work.products == 1;
  }
};

/// The packed main loop. A panel of B stays in cache while every row of the block passes it, and
/// the next panel, which may be the next block's, is fetched meanwhile if there is room for it.
struct Preload {
  static constexpr std::string_view name = "preload";

  static bool suits(const Workload& /*work*/, const Machine& /*machine*/) { return true; }

  static Blocking blocking(const Workload& work, const Machine& machine) {
    const int workers = detail::useful_workers(work, machine);
    const GemmShape block = detail::partition(work, machine, workers, largest_block(work, machine));
    const bool room_for_next =
        block.n * block.k * element_bytes(work.b.dtype) < machine.caches.l2_share();
    return {.pipeline = name,
            .block = block,
            .strip_rows = block.k > 512 && work.a.storage != Storage::columns ? 24 : 48,
            .staging = work.b.storage == Storage::panels ? Staging::in_place : Staging::one_buffer,
            .prefetch = room_for_next && detail::outgrows_l2(work, machine),
            .workers = workers,
            .copy_a = block.n >= 256 && work.shape.k >= 1024};
  }

 private:
  /// A is read once for each panel's width, and the sums read and written once for its depth.
  static GemmShape largest_block(const Workload& work, const Machine& machine) {
    const auto [m, n, k] = work.shape;
    const Index elements = detail::panel_elements(machine);
    // With few rows, packing is much of the work. It is fastest on a page of each of B's rows.
    if (work.b.storage == Storage::rows && m < 256 && n >= 1024) {
      return {detail::most_block_rows, 1024, std::max<Index>(std::min(4 * m, elements / 1024), 64)};
    }
    const Index depth = elements >= (256 << 10) ? 1024 : 512;
    const Index width =
        round_up(std::max<Index>(std::min(elements / depth, n), 1), machine.tile_width);
    return {detail::most_block_rows, width, std::clamp<Index>(elements / width, depth, 1024)};
  }
};

/// As Preload, but the next panel is also packed meanwhile, into a second buffer.
struct Pingpong {
  static constexpr std::string_view name = "pingpong";

  /// On a CPU the same core does both jobs, and the second buffer only crowds the cache.
  static bool suits(const Workload& /*work*/, const Machine& /*machine*/) { return false; }

  static Blocking blocking(const Workload& work, const Machine& machine) {
    Blocking blocking = Preload::blocking(work, machine);
    blocking.pipeline = name;
    if (blocking.staging == Staging::one_buffer) blocking.staging = Staging::two_buffers;
    return blocking;
  }
};

/// Uses the first of Policies that suits, unless it is told which by name. One must always suit.
template <Pipeline... Policies>
class FirstSuitable {
 public:
  static Result<FirstSuitable> parse(std::string_view name) {
    FirstSuitable policy;
    if (name == "auto" ||
        ((name == Policies::name && (policy.forced_ = Policies::name, true)) || ...)) {
      return policy;
    }
    return invalid_value("pipeline is '", name, "'; it must be one of auto",
                         (std::string(", ") += Policies::name)...);
  }

  Blocking blocking(const Workload& work, const Machine& machine) const {
    Blocking result;
    const auto tried = [&]<class Policy>(Policy) {
      const bool chosen = forced_.empty() ? Policy::suits(work, machine) : forced_ == Policy::name;
      if (chosen) result = Policy::blocking(work, machine);
      return chosen;
    };
    (tried(Policies{}) || ...);
    return result;
  }

 private:
  std::string_view forced_;
};

using Auto = FirstSuitable<Small, FewRows, ResidentA, Pingpong, Preload>;

}  // namespace tilewright::pipeline
