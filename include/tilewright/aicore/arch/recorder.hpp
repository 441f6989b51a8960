#pragma once

#include <numeric>
#include <span>
#include <unordered_map>

#include "tilewright/aicore/arch/transcript.hpp"
#include "tilewright/core/interrupt.hpp"

namespace tilewright::aicore {

/// Describes one operation on one pipe, for `Core::issue`.
struct Operation {
  const char* name;  ///< The string must outlive the Report, as a literal does.
  Pipe pipe;
  double cycles;  ///< With a tile in GM this is a minimum, as the memory system may be slower.

  /// At most one of these tiles is in GM.
  std::initializer_list<const Tile*> reads;
  std::initializer_list<const Tile*> writes;

  bool adds = false;  ///< It adds to its tile in GM, which others may do at the same time.
  double effort = 1;  ///< It makes this many times as many requests to GM as a plain copy.

  const detail::Modifiers* modifiers = nullptr;  ///< This is internal.
};

namespace detail {

inline Status check_cores(const Chip& chip, Index cube_cores) {
  TILEWRIGHT_TRY(chip.check());
  if (cube_cores >= 1 && cube_cores <= chip.most_cores) return {};
  return invalid_value("cores is ", cube_cores, "; on ", chip.name, " it must be from 1 to ",
                       chip.most_cores);
}

inline constexpr Index most_instructions = Index{1} << 25;

inline Status too_many_instructions() {
  return invalid_value(
      "the program has over ", most_instructions,
      " instructions, which is the model's limit; give a smaller product or larger tiles");
}

/// Rows in GM are read fastest if they begin at multiples of this many bytes.
inline constexpr Index aligned_bytes = 512;

/// GM is accessed in requests of this many bytes. A row that begins within one splits them all.
inline constexpr Index request_bytes = 256;

/// Describes an access to GM, including the length and alignment of its contiguous runs.
inline GlobalAccess global_access(const Chip& chip, const Tile& tile, bool writes,
                                  const Operation& operation) {
  const bool by_rows = runs_along_rows(tile.format);
  const auto along = by_rows ? tile.layout.mode<1>() : tile.layout.mode<0>();
  const auto across = by_rows ? tile.layout.mode<0>() : tile.layout.mode<1>();
  const Index length = by_rows ? tile.columns() : tile.rows();
  const Index lines = by_rows ? tile.rows() : tile.columns();
  const Index size = element_bytes(tile.dtype);

  Index run = lines * length * size;
  double unaligned = 0;
  if (is_fractal(tile.format)) {
    if (round_up(lines, fractal_lines) < across.extent) run = lines * line_bytes;
  } else if (along.outer.stride != 1 && length > 1) {
    run = size;
  } else if (across.outer.stride != length && lines > 1) {
    run = length * size;
    if (!chip.copies_unaligned || operation.pipe == Pipe::fix)
      unaligned = 1 - real(std::gcd(across.outer.stride * size, request_bytes)) / request_bytes;
  }
  return {tile.owner,         tile.matrix, tile.box_rows,
          tile.box_columns,   writes,      writes && operation.adds,
          real(tile.bytes()), real(run),   unaligned,
          operation.effort};
}

/// Checks the calls on a program's cores, and appends them to a Listing. It keeps the first error,
/// and records nothing after that.
class Recorder {
 public:
  /// Invalid arguments are kept as the error, and replaced so that later calls are safe.
  Recorder(const Chip& chip, Index cube_cores, bool computes, Index cards)
      : status_(check_cores(chip, cube_cores)),
        listing_{chip.check().ok() ? chip : chips.front(), computes} {
    if (cards < 1 || cards > Links::most_cards)
      fail("there are ", cards, " cards; there must be from 1 to ", Links::most_cards);
    Names& names = listing_.names;
    if (status_.ok()) names = {static_cast<int>(cube_cores), static_cast<int>(cards)};
    listing_.cores.resize(static_cast<std::size_t>(names.card_groups) *
                          static_cast<std::size_t>(names.cards) * cores_in_a_group);
  }

  std::string core_name(int core) const { return listing_.names.core(core); }

  Listing& listing() { return listing_; }
  const Listing& listing() const { return listing_; }
  const Status& status() const { return status_; }
  bool is_full() const { return instructions_ > most_instructions; }

  /// Also records into `transcript`, which is borrowed. Nothing must have been recorded yet.
  void transcribe(Transcript& transcript) {
    transcript_ =
        &(transcript = {transcript.is_checked, transcript.bin, transcript.learner, listing_.chip});
    transcript.cores.resize(listing_.cores.size());
  }

  /// Returns null unless there is one.
  Transcript* transcript() const { return transcript_; }

  template <class... Pieces>
  void fail(const Pieces&... pieces) {
    if (status_.ok()) status_ = invalid_value(pieces...);
  }

  void add(Port port, Instruction::Kind kind, std::size_t number) {
    tilewright::detail::poll_interrupt();
    if (pipe_index(port) < 0) fail(core_name(port.core), " has no pipe ", name_of(port.pipe));
    if (++instructions_ == most_instructions + 1) fail(too_many_instructions().message());
    if (!status_.ok()) return;
    const Instruction instruction{kind, port.pipe, static_cast<std::uint32_t>(number)};
    nth(listing_.cores, port.core).push_back(instruction);
    if (transcript_ != nullptr)
      nth(transcript_->cores, port.core)
          .push_back({Transcript::Entry::Kind::instruction, instruction});
  }

  /// Returns whether the operation was valid, and so was recorded.
  bool add(int core, const Operation& operation) {
    if (!(operation.cycles >= 0 && operation.cycles < 1e15 && operation.effort >= 0 &&
          operation.effort < 1e6))
      fail(operation.name, " has cycles or an effort that are negative or not finite");
    if (!status_.ok()) return false;
    RecordedOperation recorded{operation.name, static_cast<float>(operation.cycles),
                               static_cast<std::uint32_t>(listing_.local_accesses.size()), -1, 0};
    for (const Tile* tile : operation.reads) add_access(core, operation, *tile, false, recorded);
    for (const Tile* tile : operation.writes) add_access(core, operation, *tile, true, recorded);
    add({core, operation.pipe}, Instruction::Kind::operation, listing_.operations.size());
    listing_.operations.push_back(recorded);
    if (transcript_ != nullptr) transcribe(operation);
    return status_.ok();
  }

  /// Records a set or a wait. `port` is the flag's source for a set, and its target for a wait.
  void add(Port port, Instruction::Kind kind, const Flag& flag) {
    if (!check_flag(flag)) return;
    const auto [entry, is_new] = flag_numbers_.try_emplace(flag.key(), listing_.flags.size());
    if (is_new) listing_.flags.push_back(flag);
    add(port, kind, entry->second);
  }

 private:
  void transcribe(const Operation& operation) {
    transcript_->operations.push_back(
        {operation.name, Transcript::Tiles(operation.reads), Transcript::Tiles(operation.writes),
         operation.adds,
         operation.modifiers != nullptr ? *operation.modifiers : Modifiers{.is_built_in = false}});
  }

  bool check_flag(const Flag& flag) {
    const auto [from, to, id] = flag;
    const bool joined = from.core == to.core || (from.cube() == to.cube() &&
                                                 is_cube_core(from.core) != is_cube_core(to.core));
    if (!joined || to.core < 0 || to.core >= std::ssize(listing_.cores) || from.core < 0) {
      fail("there is no ", listing_.names.flag(flag),
           "; flags join only a cube core and its own vector cores");
    } else if (pipe_index(from) < 0 || pipe_index(to) < 0) {
      fail("there is no ", listing_.names.flag(flag), ", as a core lacks that pipe");
    } else if (id < 0 || id >= Flag::ids) {
      fail("there is no ", listing_.names.flag(flag), "; two pipes have the flags 0 to ",
           Flag::ids - 1);
    }
    return status_.ok();
  }

  /// Checks that the core can reach the tile, and records the access.
  void add_access(int core, const Operation& operation, const Tile& tile, bool writes,
                  RecordedOperation& recorded) {
    if (tile.outside)
      return fail(operation.name, " on ", core_name(core),
                  " is given a slice that reaches outside its tile in ", name_of(tile.memory));
    if (tile.empty()) return;
    if (tile.memory == Memory::global) {
      if (recorded.global >= 0 || operation.pipe == Pipe::scalar)
        return fail(operation.name,
                    " must have at most one tile in GM, and none on the scalar pipe");
      recorded.global = static_cast<std::int32_t>(listing_.global_accesses.size());
      listing_.global_accesses.push_back(global_access(listing_.chip, tile, writes, operation));
      RecordedArray& array = nth(listing_.arrays, tile.owner);
      if (writes && !array.writable)
        fail(operation.name, " writes to ", array.name, ", which is const");
      if (is_cube_core(core) && array.card != listing_.names.card_of(core))
        fail(operation.name, " on ", core_name(core), " cannot reach ", array.name, " of card ",
             array.card, "; only vector cores use the links");
      if (tile.reshaped)
        fail(operation.name, " reshapes ", array.name,
             "; only a scratchpad can hold another shape");
      array.written |= writes;
      return;
    }
    // Only FIX and MTE3 can reach another core's memory, by writing to UB and L1 of their group.
    const Pipe crossing = tile.memory == Memory::l1 ? Pipe::mte3 : Pipe::fix;
    const bool writes_to_own_group = operation.pipe == crossing && writes &&
                                     tile.owner / cores_in_a_group == core / cores_in_a_group;
    if (tile.owner != core && !writes_to_own_group)
      return fail(operation.name, " on ", core_name(core), " cannot reach ", name_of(tile.memory),
                  " of ", core_name(tile.owner));
    const Index begin = tile.address_of(0, 0);
    const Index end =
        tile.address_of(tile.rows() - 1, tile.columns() - 1) + element_bytes(tile.dtype);
    if (end > tile.limit) {
      return fail(operation.name, " on ", core_name(core), " overflows its tile in ",
                  name_of(tile.memory), ": it needs ", end - begin, " bytes, and there are ",
                  tile.limit - begin);
    }
    using Interval = LocalAccess::Interval;
    listing_.local_accesses.push_back({Interval::of({begin, end - begin}),
                                       Interval::of(tile.box_rows), Interval::of(tile.box_columns),
                                       static_cast<std::int32_t>(tile.reshaped ? -1 : tile.address),
                                       tile.lease, static_cast<std::uint16_t>(tile.owner),
                                       tile.memory, writes});
    ++recorded.locals;
  }

  Status status_;
  Listing listing_;
  std::unordered_map<int, std::size_t> flag_numbers_;
  Index instructions_ = 0;
  Transcript* transcript_ = nullptr;
};

}  // namespace detail
}  // namespace tilewright::aicore
