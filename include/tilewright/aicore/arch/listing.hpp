#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "tilewright/aicore/arch/tile.hpp"

// These types hold a recorded program, which the Recorder writes and the Engine reads.

namespace tilewright::aicore {

namespace detail {

/// A group is a cube core and its two vector cores, which are numbered in that order.
inline constexpr int cores_in_a_group = 3;

}  // namespace detail

/// One pipe of one core, as `Core::port` returns it.
struct Port {
  int core = 0;  ///< Cube and vector cores are numbered together.
  Pipe pipe = Pipe::scalar;

  /// `cube` is the number of the group's cube core. `member` is 0 for a pipe of that core, and 1 or
  /// 2 for a pipe of one of its vector cores.
  int cube() const { return core / detail::cores_in_a_group; }
  int member() const { return core % detail::cores_in_a_group; }

  friend bool operator==(const Port&, const Port&) = default;
};

/// Whose vector cores meet at a barrier: those of one card, or of all.
enum class Scope : std::uint8_t { card, team };

namespace detail {

/// One pipe sets a flag and another waits for it. They are in the same core, or in a cube core and
/// one of its vector cores.
struct Flag {
  Port from;
  Port to;
  int id = 0;

  static constexpr int ids = 8;

  /// Returns how many unconsumed sets the flag can hold.
  Index depth() const { return from.core == to.core ? 1 : 15; }

  /// Numbers the flag among those of all groups.
  int key() const;
};

struct Instruction {
  enum class Kind : std::uint8_t { operation, set, wait, unit_wait, barrier };

  Kind kind;
  Pipe pipe;
  std::uint32_t number;  ///< This indexes the Listing's operations, flags or barriers.

  bool waits() const { return kind == Kind::wait || kind == Kind::unit_wait; }
};

/// One instruction of one core.
struct Event {
  Port port;
  std::uint32_t position = 0;  ///< This is an index into the core's instructions.
};

constexpr bool is_cube_core(int core) { return core % cores_in_a_group == 0; }

/// A cube core has five pipes, and each of its two vector cores has four.
inline constexpr int pipes_in_a_group = 13;

/// Numbers a pipe among those of its group. Returns -1 if the core has no such pipe.
constexpr int pipe_index(Port port) {
  constexpr std::array of_cube{0, 1, 2, 3, 4, -1, -1};
  constexpr std::array of_vector{0, 1, -1, -1, -1, 2, 3};
  const int member = port.core % cores_in_a_group;
  const int index = (member == 0 ? of_cube : of_vector)[static_cast<std::size_t>(port.pipe)];
  return member == 0 || index < 0 ? index : 1 + 4 * member + index;
}

/// Numbers a pipe among those of all groups. The core must have that pipe.
inline int chip_pipe_index(Port port) { return port.cube() * pipes_in_a_group + pipe_index(port); }

inline int Flag::key() const {
  return (chip_pipe_index(from) * pipes_in_a_group + pipe_index(to)) * ids + id;
}

/// Names cores, pipes and flags. The groups of all cards are numbered together, card by card.
struct Names {
  int card_groups = 1;
  int cards = 1;

  int card_of(int core) const { return core / cores_in_a_group / card_groups; }

  /// Returns a name such as "cube core 1", or "vector core 2 of card 3".
  std::string core(int number) const {
    const int group = number / cores_in_a_group % card_groups;
    const int member = number % cores_in_a_group;
    return (member == 0 ? "cube core " + std::to_string(group)
                        : "vector core " + std::to_string(2 * group + member - 1)) +
           of_card(card_of(number));
  }

  std::string of_card(int card) const {
    return cards > 1 ? " of card " + std::to_string(card) : "";
  }

  std::string port(Port own) const {
    return std::string(name_of(own.pipe)) + " of " + core(own.core);
  }

  std::string flag(const Flag& own) const {
    const std::string name = "flag " + std::to_string(own.id) + " from ";
    if (own.from.core != own.to.core) return name + port(own.from) + " to " + port(own.to);
    return name + std::string(name_of(own.from.pipe)) + " to " + port(own.to);
  }
};

/// An operation's access to a tile in a scratchpad.
struct LocalAccess {
  /// A Range in 32-bit fields, which saves memory because a program has millions of accesses.
  struct Interval {
    std::int32_t begin;
    std::int32_t size;

    static Interval of(Range range) {
      return {static_cast<std::int32_t>(range.begin), static_cast<std::int32_t>(range.size)};
    }
    Range range() const { return {begin, size}; }
  };

  Interval bytes;  ///< This spans from the tile's first byte to its last.
  Interval rows;
  Interval columns;
  /// Rows and columns count from this address. It is -1 if the tile was reshaped.
  std::int32_t allocation;
  std::int32_t lease;
  std::uint16_t core;
  Memory memory;
  bool writes;
};

/// An operation's access to a tile in GM, with the figures that decide its speed.
struct GlobalAccess {
  int array;
  Index matrix;
  Range rows;
  Range columns;
  bool writes;
  bool adds;

  double bytes;
  double run_bytes;  ///< Each contiguous run is this long.
  double unaligned;  ///< This share of the runs is slowed by where it begins.
  double effort;

  bool same_tile(const GlobalAccess& other) const {
    return array == other.array && matrix == other.matrix && rows == other.rows &&
           columns == other.columns;
  }
};

/// An operation, whose `locals` accesses to scratchpads begin at index `first_local`.
struct RecordedOperation {
  const char* name;
  float cycles;
  std::uint32_t first_local;
  std::int32_t global;  ///< This indexes the accesses to GM, or is -1 if there is none.
  std::uint32_t locals;
};

struct RecordedArray {
  std::string name;
  GlobalArray array;
  std::optional<AnyArray> borrowed;  ///< This is empty if the Program owns the memory.
  bool writable;
  bool written = false;
  int card = 0;
  bool is_workspace = false;  ///< The caller neither writes nor reads it.

  std::optional<AnyArray> whole{};                ///< The array that it is a view of.
  std::shared_ptr<std::vector<f32>> constants{};  ///< Its elements, if the host has computed them.
};

struct RecordedBarrier {
  Scope scope;
  std::size_t operations_before;

  /// For `insert_flags`, the arrays whose accesses it must order. Without a list, it orders all.
  std::optional<std::vector<int>> arrays;
};

/// A whole program: each core's instructions, and the tables that they refer to.
struct Listing {
  Chip chip;
  bool computes;  ///< If this is false, the program is only checked and timed.
  Names names{};
  std::vector<std::vector<Instruction>> cores{};
  std::vector<Flag> flags{};
  std::vector<RecordedOperation> operations{};
  std::vector<std::function<void()>> effects{};  ///< If it computes, each operation has one.
  std::vector<LocalAccess> local_accesses{};
  std::vector<GlobalAccess> global_accesses{};
  std::vector<RecordedArray> arrays{};
  std::vector<RecordedBarrier> barriers{};
  std::vector<LocalAccess::Interval> leases{};  ///< The bytes that each has of its scratchpad.

  int groups() const { return static_cast<int>(cores.size()) / cores_in_a_group; }

  const Instruction& instruction_at(const Event& event) const {
    return nth(cores, event.port.core)[event.position];
  }
};

}  // namespace detail
}  // namespace tilewright::aicore
