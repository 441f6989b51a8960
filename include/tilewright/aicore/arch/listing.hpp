#pragma once

#include <functional>
#include <optional>
#include <string>

#include "tilewright/aicore/arch/tile.hpp"

// A recorded program, as the engine reads it.

namespace tilewright::aicore {

namespace detail {

/// A group is a cube core and its two vector cores, which are numbered in that order.
inline constexpr int cores_in_a_group = 3;

}  // namespace detail

/// One pipe of one core, as `Core::port` gives it.
struct Port {
  int core = 0;  ///< Among the cores of both kinds.
  Pipe pipe = Pipe::scalar;

  /// Its cube core; and 0 if it is that core's own, or 1 or 2 for a vector core's.
  int cube() const { return core / detail::cores_in_a_group; }
  int member() const { return core % detail::cores_in_a_group; }

  friend bool operator==(const Port&, const Port&) = default;
};

namespace detail {

/// Set by one pipe and waited for by another: in one core, or between a cube core and one of its
/// vector cores.
struct Flag {
  Port from;
  Port to;
  int id = 0;

  static constexpr int ids = 8;

  /// How many sets it can hold that no wait has consumed.
  Index depth() const { return from.core == to.core ? 1 : 15; }
};

struct Instruction {
  enum class Kind : std::uint8_t { operation, set, wait, unit_wait, barrier };

  Kind kind;
  Pipe pipe;
  std::uint32_t number;  ///< Of its operation or flag.

  bool waits() const { return kind == Kind::wait || kind == Kind::unit_wait; }
};

/// One instruction of one core.
struct Event {
  Port port;
  std::uint32_t position = 0;  ///< This is an index into the core's instructions.
};

/// Such as "cube core 1" or "vector core 2".
inline std::string core_name(int core) {
  const int group = core / cores_in_a_group;
  const int member = core % cores_in_a_group;
  return member == 0 ? "cube core " + std::to_string(group)
                     : "vector core " + std::to_string(2 * group + member - 1);
}

constexpr bool is_cube_core(int core) { return core % cores_in_a_group == 0; }

/// A track is a pipe's number among those of a cube core and its two vector cores.
inline constexpr int tracks_in_a_group = 13;

/// -1 if the core has no such pipe.
constexpr int track_of(Port port) {
  constexpr std::array of_cube{0, 1, 2, 3, 4, -1, -1};
  constexpr std::array of_vector{0, 1, -1, -1, -1, 2, 3};
  const int member = port.core % cores_in_a_group;
  const int track = (member == 0 ? of_cube : of_vector)[static_cast<std::size_t>(port.pipe)];
  return member == 0 || track < 0 ? track : 1 + 4 * member + track;
}

/// Numbers a pipe among those of all groups. The core must have that pipe.
inline int chip_pipe_index(Port port) { return port.cube() * tracks_in_a_group + track_of(port); }

inline std::string port_name(Port port) {
  return std::string(name_of(port.pipe)) + " of " + core_name(port.core);
}

inline std::string flag_name(const Flag& flag) {
  const std::string name = "flag " + std::to_string(flag.id) + " from ";
  if (flag.from.core != flag.to.core)
    return name + port_name(flag.from) + " to " + port_name(flag.to);
  return name + std::string(name_of(flag.from.pipe)) + " to " + port_name(flag.to);
}

struct LocalAccess {
  /// In few bytes, as a program has millions.
  struct Interval {
    std::int32_t begin;
    std::int32_t size;

    static Interval of(Range range) {
      return {static_cast<std::int32_t>(range.begin), static_cast<std::int32_t>(range.size)};
    }
    Range range() const { return {begin, size}; }
  };

  Interval bytes;  ///< From the tile's first to its last.
  Interval rows;
  Interval columns;
  /// Rows and columns count from this address. It is -1 if the tile was reshaped.
  std::int32_t allocation;
  std::uint16_t core;
  Memory memory;
  bool writes;
};

struct GlobalAccess {
  int array;
  Index matrix;
  Range rows;
  Range columns;
  bool writes;
  bool adds;

  double bytes;
  double run_bytes;  ///< Of each contiguous run.
  bool aligned;
  double effort;

  bool same_tile(const GlobalAccess& other) const {
    return array == other.array && matrix == other.matrix && rows == other.rows &&
           columns == other.columns;
  }
};

struct RecordedOperation {
  const char* name;
  float cycles;
  std::uint32_t first_local;
  std::int32_t global;  ///< -1 if it does not touch GM.
  std::uint8_t locals;
};

struct RecordedArray {
  std::string name;
  GlobalArray array;
  std::optional<AnyArray> borrowed;
  bool writable;
  bool written = false;
};

struct Listing {
  Chip chip;
  bool computes;  ///< If this is false, the program is only checked and timed.
  std::vector<std::vector<Instruction>> cores{};
  std::vector<Flag> flags{};
  std::vector<RecordedOperation> operations{};
  std::vector<std::function<void()>> effects{};  ///< If it computes, each operation has one.
  std::vector<LocalAccess> local_accesses{};
  std::vector<GlobalAccess> global_accesses{};
  std::vector<RecordedArray> arrays{};

  int groups() const { return static_cast<int>(cores.size()) / cores_in_a_group; }

  const Instruction& instruction_at(const Event& event) const {
    return nth(cores, event.port.core)[event.position];
  }
};

}  // namespace detail
}  // namespace tilewright::aicore
