#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>

#include "tilewright/core/index.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

// Tuning values measured on particular CPUs. To tune for another CPU, add a row.

namespace tilewright::arch {

/// The prices of the cost model, in cycles. They are fitted to two cores of a Zen 3, and hold well
/// enough on Zen 4 and Ice Lake to rank plans. Those of the matrix unit are from Sapphire Rapids.
struct Prices {
  // Fixed costs.
  double handover = 5000;
  double per_item = 100;
  double per_split = 4000;
  double per_step = 500;

  // Each piece of a tile program's split block stages its operands again and must be merged.
  double per_program_piece = 60000;

  // Costs per sum that is kept as a partial result, fetched from another core, or transposed.
  double per_kept_sum = 0.15;
  double per_fetched_sum = 0.5;
  double per_transposed_sum = 1.2;

  // Costs per copied element of B, by how B is stored.
  double per_copy_of_panels = 0.15;
  double per_copy_of_rows = 0.35;
  double per_copy_of_columns = 0.5;
  double per_copy_of_scattered = 2;

  // Costs per element of A. Every block in a row of blocks reads A, and may copy it, separately.
  double per_read_of_a = 0.05;
  double per_copy_of_a = 0.3;

  // Costs of multiplying. Each pass over a tile's sums is priced as this many extra steps along K.
  double steps_per_pass = 17;
  double steps_per_dot_product = 50;
  double dot_product_slowdown = 1.7;

  // The rate of a matrix unit that is fed from L2, and its cost per pass.
  double matrix_unit_rate = 256;
  double steps_per_matrix_unit_pass = 64;

  // Costs per byte fetched from each level. Starting a contiguous run costs `bytes_per_run` bytes.
  double per_byte_in_l2 = 0.005;
  double per_byte_in_l3 = 0.015;
  double per_byte_in_memory = 0.16;
  double bytes_per_run = 550;

  // The fraction of an evenly paced fetch that is not hidden behind the multiplies.
  double exposed = 0.45;
};

/// A CPU as CPUID and /proc/cpuinfo identify it. The vendor is empty except on x86.
struct CpuModel {
  std::string_view vendor{};
  Index family = 0;
  Index model = 0;
};

/// How a multiply of a few rows reads quantised weights from memory. It changes no bit of a result.
/// `StreamedByteTiles` always prefetches at least its next stretch of K.
struct WeightStreams {
  static constexpr Index most = 8;

  Index count = 4;              ///< The panels that are read side by side.
  Index prefetch_bytes = 1024;  ///< How far ahead each is prefetched, or 0 for not at all.
};

/// The most rows of a register tile that reads packed floats as two streams.
inline constexpr Index most_two_stream_rows = 8;

/// What the planner knows of one model of CPU, when it runs vectors of one width.
struct CpuProfile {
  std::string_view name;

  /// The CPUs that this row matches. The first match is used, and an empty vendor matches any.
  std::string_view vendor{};
  Range families{0, 512};
  Range models{0, 256};
  Index lanes = 0;

  /// Up to this many rows widen packed 16-bit weights in registers. More share a widened copy.
  Index most_widening_rows = Index{1} << 62;

  /// Whether transposing B hides behind fetching it as fully as a plain copy does.
  bool transposes_for_free = false;

  /// The time of a register tile that is one vector wide, as a fraction of a full tile's.
  double least_tile_share = 0.625;

  /// Up to this many panels, a partly filled vector costs no more than dot products would.
  Index panels_without_tail = 1;

  /// Only a row for particular models has this. Other CPUs are probed.
  std::optional<WeightStreams> streams{};

  /// Whether a few rows read packed floats fastest as two long streams. It needs 16 lanes.
  bool reads_floats_in_two_streams = false;

  Prices prices{};

  constexpr bool matches(const CpuModel& cpu) const {
    return (vendor.empty() || vendor == cpu.vendor) &&
           intersection(families, {cpu.family, 1}).size > 0 &&
           intersection(models, {cpu.model, 1}).size > 0;
  }
};

inline constexpr std::array cpu_profiles{
    // Two streams are the fastest here, and a quarter faster at this distance than at 1 KiB.
    CpuProfile{.name = "Zen 5",
               .vendor = "AuthenticAMD",
               .families = {26, 1},
               .lanes = 16,
               .most_widening_rows = 160,
               .transposes_for_free = true,
               .least_tile_share = 0.375,
               .streams = {{2, 4096}},
               .reads_floats_in_two_streams = true},
    // Four streams read a third faster than one, and up to 10% faster than eight.
    CpuProfile{.name = "Zen 3",
               .vendor = "AuthenticAMD",
               .families = {25, 1},
               .models = {0, 16},
               .lanes = 8,
               .streams = {{4, 1024}}},
    CpuProfile{.name = "like Zen 4",
               .vendor = "AuthenticAMD",
               .families = {25, 512},
               .lanes = 16,
               .most_widening_rows = 160,
               .transposes_for_free = true,
               .least_tile_share = 0.375},
    CpuProfile{
        .name = "like Ice Lake", .lanes = 16, .most_widening_rows = 80, .panels_without_tail = 3},
    CpuProfile{.name = "like Zen 3", .lanes = 8}, CpuProfile{.name = "not measured", .lanes = 4}};

constexpr const CpuProfile& cpu_profile(const CpuModel& cpu, Index lanes) {
  return *std::find_if(cpu_profiles.begin(), cpu_profiles.end() - 1, [&](const CpuProfile& row) {
    return row.lanes == lanes && row.matches(cpu);
  });
}

/// Returns the streams that were measured on this model of CPU, if any were.
constexpr std::optional<WeightStreams> measured_streams(const CpuModel& cpu) {
  for (const CpuProfile& row : cpu_profiles) {
    if (row.streams && row.matches(cpu)) return row.streams;
  }
  return std::nullopt;
}

/// Returns this machine's CPU. The result is cached, because CPUID is slow in a virtual machine.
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

/// Tuning values for the inner loops. They are fixed at compile time, so there is a row for each
/// vector width and not for each CPU.
struct KernelProfile {
  Index lanes = 0;

  /// The most rows of floats for which quantised weights are decoded in registers, and the number
  /// of rows that share each decoded vector.
  Index streamed_float_rows = 2;
  Index rows_sharing_floats = 1;

  /// The same limit for rows of bytes. The first is for a dot-product instruction and 32 registers,
  /// as on Zen 4; the second is for CPUs without that instruction, such as Zen 3. On Ice Lake,
  /// staging from 11 rows would gain up to 20% for Q4_0, and lose as much for Q8_0.
  Index streamed_rows_with_dots = 12;
  Index streamed_rows_without_dots = 8;

  /// Whether a multiply of two rows prefetches packed bf16 weights into L1.
  bool prefetches_bf16_for_two_rows = false;

  /// The most bytes of a paged cache in one multiply. On Zen 3, twice this is up to 7% slower.
  Index most_page_group_bytes = 16 << 10;
};

inline constexpr std::array kernel_profiles{
    // The row limits were measured on Ice Lake. On Zen 4, a prefetch into L1 is up to 30% slower
    // than one into L2.
    KernelProfile{.lanes = 16, .streamed_float_rows = 8, .rows_sharing_floats = 4},
    // On Zen 3, the prefetch gains 5-10% on weights in memory; with other types and row counts, it
    // loses as much on weights in cache.
    KernelProfile{.lanes = 8,
                  .streamed_float_rows = 5,
                  .rows_sharing_floats = 4,
                  .prefetches_bf16_for_two_rows = true},
    KernelProfile{}};

constexpr KernelProfile kernel_profile(Index lanes) {
  return *std::find_if(kernel_profiles.begin(), kernel_profiles.end() - 1,
                       [&](const KernelProfile& row) { return row.lanes == lanes; });
}

}  // namespace tilewright::arch
