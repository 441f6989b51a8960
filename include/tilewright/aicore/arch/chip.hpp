#pragma once

#include "tilewright/aicore/arch/fractal.hpp"
#include "tilewright/core/status.hpp"

// The model's chips are the rows of one table of parameters, and each row has a tag type.
// docs/aicore.md gives the sources of the figures.

namespace tilewright {
namespace aicore {

/// A pipe is a unit that runs its own queue of instructions in order. A cube core has the first
/// five, and a vector core has `scalar`, `mte2`, `vector` and `mte3`.
enum class Pipe : std::uint8_t { scalar, mte2, mte1, cube, fix, vector, mte3 };

inline constexpr std::array all_pipes{Pipe::scalar, Pipe::mte2,   Pipe::mte1, Pipe::cube,
                                      Pipe::fix,    Pipe::vector, Pipe::mte3};

constexpr std::string_view name_of(Pipe pipe) {
  return std::array{"S", "MTE2", "MTE1", "M", "FIX", "V", "MTE3"}[static_cast<std::size_t>(pipe)];
}

/// A cube core has the first six memories, a vector core has UB, and all cores share GM.
enum class Memory : std::uint8_t { l1, l0a, l0b, l0c, bias, fixpipe, ub, global };

namespace detail {

/// A scratchpad is a memory that belongs to one core.
inline constexpr std::array scratchpads{Memory::l1,   Memory::l0a,     Memory::l0b, Memory::l0c,
                                        Memory::bias, Memory::fixpipe, Memory::ub};

}  // namespace detail

constexpr std::string_view name_of(Memory memory) {
  return std::array{"L1", "L0A", "L0B", "L0C", "the bias table", "the fixpipe buffer", "UB", "GM"}
      [static_cast<std::size_t>(memory)];
}

/// These constants are not published. scripts/fit_aicore.py fits them to measured times, so their
/// values change as the model improves.
struct Calibration {
  double launch_microseconds = 5.01;  ///< The cores begin this long after a launch.
  double issue_cycles = 6;            ///< The scalar pipe takes this long to issue an instruction.
  double start_cycles = 14.6;         ///< A pipe takes this long to begin an operation.
  double latency_cycles = 375;  ///< A flag takes this long to follow a GM read or change cores.

  // One core's outstanding requests can carry this many bytes a cycle from GM and from L2.
  double gm_core_rate = 71.7;
  double l2_core_rate = 145;

  double gm_efficiency = 0.983;    ///< Long runs reach this fraction of GM's bandwidth.
  double run_bytes = 159;          ///< Beginning a contiguous run costs as much as these bytes.
  double unaligned_speed = 0.364;  ///< A row that is not aligned has this relative speed.
  double contention = 0.08;        ///< Each doubling of a tile's readers adds this relative delay.

  /// After the launch, a core waits this long for its first instructions and addresses.
  double cold_start_microseconds = 6.72;
};

/// The cards of one host are a full mesh, with a link in each direction between any two.
struct Links {
  static constexpr Index most_cards = 8;

  double gigabytes_a_second = 28;
  double efficiency = 0.7;            ///< Transfers reach this fraction of that.
  double latency_microseconds = 0.5;  ///< A transfer takes this long to begin.
  double barrier_microseconds = 7;    ///< The time of a barrier over all the cards.
};

/// The sizes and rates of one generation of the AI Core.
struct Chip {
  std::string_view name;
  Index most_cores;  ///< This counts cube cores, each of which has two vector cores.
  Index usual_cores;
  double gigahertz;
  std::array<Index, detail::scratchpads.size()> kibibytes;  ///< The sizes are in Memory's order.
  Format l0a_format;

  double gm_terabytes_a_second;
  double l2_terabytes_a_second;
  Index l2_megabytes;

  // These rates are in bytes a cycle.
  double l1_to_l0b;
  double l0c_to_ub;  ///< This is 0 if the chip has no such path.
  double ub_to_l1;   ///< So is this.

  /// The cycles that a vector instruction costs besides its passes. If this is 0, the chip chains
  /// instructions through registers, and each takes one cycle for a vector.
  double vector_start_cycles;

  bool has_small_floats;  ///< Whether it has FP8 and the MX formats.

  /// Whether MTE2 and MTE3 copy unaligned rows at full speed, so that only FIX is slowed.
  bool copies_unaligned;

  Calibration calibration{};
  Links links{};

  double l1_to_l0a = 256;
  double gm_to_l1 = 256;
  double gm_to_ub = 128;
  double l0c_to_gm = 128;
  double ub_to_gm = 128;
  double vector_width = 256;

  double f16_multiply_adds = 4096;  ///< The cube does this many in a cycle.

  double barrier_microseconds = 1;  ///< The time of a barrier over one card's vector cores.

  double cycles_in(double microseconds) const { return 1000 * gigahertz * microseconds; }

  /// Refuses parameters that would make the model overflow or divide by zero.
  Status check() const {
    const auto all_from = [](double least, std::initializer_list<double> values) {
      return std::ranges::all_of(values,
                                 [&](double value) { return value >= least && value <= 1e6; });
    };
    const Calibration& fit = calibration;
    const bool sizes =
        most_cores >= 1 && most_cores <= 1024 && l2_megabytes >= 1 && l2_megabytes <= 65536 &&
        std::ranges::all_of(kibibytes, [](Index size) { return size >= 0 && size <= 65536; });
    if (!sizes)
      return invalid_value(
          "a chip has 1 to 1024 cores, 1 to 65536 MB of L2, and scratchpads of up to 64 MiB");
    if (all_from(0, {l0c_to_ub, fit.launch_microseconds, fit.issue_cycles, fit.start_cycles,
                     fit.latency_cycles, fit.run_bytes, fit.contention, fit.cold_start_microseconds,
                     ub_to_l1, vector_start_cycles, barrier_microseconds,
                     links.latency_microseconds, links.barrier_microseconds}) &&
        all_from(1e-6, {gigahertz, gm_terabytes_a_second, l2_terabytes_a_second, l1_to_l0a,
                        l1_to_l0b, gm_to_l1, gm_to_ub, l0c_to_gm, ub_to_gm, vector_width,
                        f16_multiply_adds, fit.gm_core_rate, fit.l2_core_rate, fit.gm_efficiency,
                        fit.unaligned_speed, links.gigabytes_a_second, links.efficiency})) {
      return {};
    }
    return invalid_value("a chip's constants must be from 0 to a million, and its rates above 0");
  }

  /// Global memory has no limit.
  constexpr Index capacity(Memory memory) const {
    if (memory == Memory::global) return std::numeric_limits<Index>::max();
    return kibibytes[static_cast<std::size_t>(memory)] << 10;
  }
};

// clang-format off
inline constexpr std::array<Chip, 2> chips{{
  //             cores   GHz    L1  L0A L0B L0C bias fix UB   L0A         GM   L2    MB   →L0B →UB  →L1  V   FP8    unaligned
  {"atlas-a2",   24, 20, 1.8,  {512, 64, 64, 128, 1, 7,  192}, Format::zZ, 1.8, 7.86, 192, 128, 0,   0,   26, false, false},
  {"ascend-950", 32, 32, 1.65, {512, 64, 64, 256, 4, 16, 248}, Format::zN, 1.6, 5.2,  128, 256, 128, 128, 0,  true,  true,
   {.launch_microseconds = 3.34, .run_bytes = 19.8, .unaligned_speed = 0.298, .cold_start_microseconds = 0},
   {.gigabytes_a_second = 45}},
}};
// clang-format on

inline Result<Chip> find_chip(std::string_view name) {
  std::string known;
  for (const Chip& chip : chips) {
    if (chip.name == name) return chip;
    known.append(known.empty() ? "" : ", ").append(chip.name);
  }
  return invalid_value("chip is '", name, "'; it must be one of ", known);
}

}  // namespace aicore

namespace arch {

struct AtlasA2 {
  static constexpr aicore::Chip chip = aicore::chips[0];
};

struct Ascend950 {
  static constexpr aicore::Chip chip = aicore::chips[1];
};

}  // namespace arch
}  // namespace tilewright
