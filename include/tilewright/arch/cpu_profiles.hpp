#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "tilewright/core/index.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

// What has been measured on particular CPUs. To tune for another, add a row.

namespace tilewright::arch {

/// The prices of the cost model, in cycles. They are fitted to two cores of a Zen 3, and hold well
/// enough on Zen 4 and Ice Lake to rank plans. Those of the matrix unit are from Sapphire Rapids.
struct Prices {
  // Fixed costs.
  double handover = 5000;
  double per_item = 100;
  double per_split = 4000;
  double per_step = 500;

  // A piece of a tile program's block stages its operands again, and its state must be merged.
  double per_program_piece = 60000;

  // For each sum.
  double per_kept_sum = 0.15;
  double per_fetched_sum = 0.5;
  double per_turned_sum = 1.2;

  // For each element of B that is copied, by how it is stored.
  double per_copy_of_panels = 0.15;
  double per_copy_of_rows = 0.35;
  double per_copy_of_columns = 0.5;
  double per_copy_of_scattered = 2;

  // For each element of A, which every block of a row reads, and may copy, for itself.
  double per_read_of_a = 0.05;
  double per_copy_of_a = 0.3;

  // The multiplies. A pass over a tile's sums costs as much as some more steps along K.
  double steps_a_pass = 17;
  double steps_a_dot_product = 50;
  double dot_product_slowdown = 1.7;

  // A matrix unit that is fed from L2.
  double matrix_unit_rate = 256;
  double steps_a_matrix_unit_pass = 64;

  // Fetching, for each byte by where it is, and for each run that the hardware must pick up.
  double per_byte_in_l2 = 0.005;
  double per_byte_in_l3 = 0.015;
  double per_byte_in_memory = 0.16;
  double bytes_a_run = 550;

  // The share of an evenly paced fetch that the multiplies do not hide.
  double exposed = 0.45;
};

/// A CPU as CPUID and /proc/cpuinfo identify it. Other CPUs than x86's have no vendor here.
struct CpuModel {
  std::string_view vendor{};
  Index family = 0;
  Index model = 0;
};

/// What the planner knows of one model of CPU, when it runs vectors of one width.
struct CpuProfile {
  std::string_view name;

  /// The CPUs that it is for. The first row that fits is taken, and no vendor stands for any.
  std::string_view vendor{};
  Range families{0, 512};
  Range models{0, 256};
  Index lanes = 0;

  /// Up to this many rows widen packed 16-bit weights in registers. More share a widened copy.
  Index most_widening_rows = Index{1} << 62;

  /// Whether transposing B hides behind fetching it as fully as a plain copy does.
  bool transposes_for_free = false;

  /// The share of a whole register tile's time that one with a single vector takes.
  double least_tile_share = 0.625;

  /// Up to this many panels, a partly filled vector costs no more than dot products would.
  Index panels_without_tail = 1;

  Prices prices{};
};

inline constexpr std::array cpu_profiles{
    CpuProfile{.name = "Zen 4 and 5",
               .vendor = "AuthenticAMD",
               .families = {25, 512},
               .lanes = 16,
               .most_widening_rows = 160,
               .transposes_for_free = true,
               .least_tile_share = 0.375},
    CpuProfile{.name = "Ice Lake", .lanes = 16, .most_widening_rows = 80, .panels_without_tail = 3},
    CpuProfile{.name = "Zen 3", .lanes = 8}, CpuProfile{.name = "not measured", .lanes = 4}};

constexpr const CpuProfile& cpu_profile(const CpuModel& cpu, Index lanes) {
  const auto has = [](Range range, Index number) {
    return intersection(range, {number, 1}).size > 0;
  };
  return *std::find_if(cpu_profiles.begin(), cpu_profiles.end() - 1, [&](const CpuProfile& row) {
    return row.lanes == lanes && (row.vendor.empty() || row.vendor == cpu.vendor) &&
           has(row.families, cpu.family) && has(row.models, cpu.model);
  });
}

/// The CPU that is running. It is asked once, as CPUID is slow in a virtual machine.
inline const CpuModel& this_cpu() {
  static const CpuModel cpu = []() -> CpuModel {
#if defined(__x86_64__)
    static std::array<unsigned, 3> vendor{};
    unsigned version = 0;
    unsigned unused = 0;
    __get_cpuid(0, &unused, vendor.data(), &vendor[2], &vendor[1]);
    __get_cpuid(1, &version, &unused, &unused, &unused);
    return {{reinterpret_cast<const char*>(vendor.data()), sizeof vendor},
            (version >> 8 & 15) + (version >> 20 & 255),
            (version >> 4 & 15) | (version >> 12 & 0xf0)};
#else
    return {};
#endif
  }();
  return cpu;
}

/// What shapes the inner loops. It is fixed when they are compiled, so it has a row for each width
/// of vector, and not for each CPU.
struct KernelProfile {
  Index lanes = 0;

  /// How many panels of quantised weights are read side by side.
  Index weight_streams = 8;

  /// Up to this many rows of floats decode quantised weights in registers, and so many of them
  /// share each decoding.
  Index streamed_float_rows = 2;
  Index rows_sharing_floats = 1;

  /// Likewise for rows of bytes: with a dot-product instruction and 32 registers, as on Zen 4; and
  /// without one, as on Zen 3.
  Index streamed_rows_with_dots = 12;
  Index streamed_rows_without_dots = 7;

  /// Whether two rows prefetch packed bf16 weights into L1.
  bool prefetches_bf16_for_two_rows = false;

  /// How much of a paged cache goes through one multiply. On Zen 3, twice this is up to 7% slower.
  Index most_page_group_bytes = 16 << 10;
};

inline constexpr std::array kernel_profiles{
    // The rows were measured on Ice Lake. On Zen 4, a prefetch into L1 is up to 30% slower than one
    // into L2.
    KernelProfile{.lanes = 16, .streamed_float_rows = 8, .rows_sharing_floats = 4},
    // On Zen 3, four streams are up to 10% faster than eight. The prefetch gains 5-10% from memory
    // there, where other types and heights lose as much from cache.
    KernelProfile{.lanes = 8,
                  .weight_streams = 4,
                  .streamed_float_rows = 5,
                  .rows_sharing_floats = 4,
                  .prefetches_bf16_for_two_rows = true},
    KernelProfile{}};

constexpr KernelProfile kernel_profile(Index lanes) {
  return *std::find_if(kernel_profiles.begin(), kernel_profiles.end() - 1,
                       [&](const KernelProfile& row) { return row.lanes == lanes; });
}

}  // namespace tilewright::arch
