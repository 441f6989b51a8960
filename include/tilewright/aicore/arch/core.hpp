#pragma once

#include <map>

#include "tilewright/aicore/arch/recorder.hpp"
#include "tilewright/aicore/arch/scratch.hpp"

namespace tilewright::aicore {

class Core;

namespace detail {
/// Tests use this to delete instructions, and so to check that each fault is found.
inline std::vector<Instruction>& instructions_of(Core& core);
}  // namespace detail

/// While it lives, a core's instructions belong to one part of its kernel. In emitted code the
/// title is that part's comment, and sections that follow each other with one title are a loop.
class [[nodiscard]] Section {
 public:
  Section(const Section&) = delete;
  Section& operator=(const Section&) = delete;

  ~Section() {
    if (entries_ != nullptr) entries_->push_back({Transcript::Entry::Kind::end_section});
  }

 private:
  friend class Core;

  Section(std::vector<Transcript::Entry>* entries, const char* name, const char* title, Form form)
      : entries_(entries) {
    if (entries_ != nullptr)
      entries_->push_back({Transcript::Entry::Kind::begin_section, {}, name, title, form});
  }

  std::vector<Transcript::Entry>* entries_;
};

/// A cube core or a vector core of a Program. Its calls only record instructions, in the order in
/// which its scalar pipe will issue them. The first error is kept, and `Program::run` returns it.
class Core {
 public:
  /// Get a Core from `Program::cube` or `Program::vector` instead of constructing one.
  Core(detail::Recorder& recorder, int number) : recorder_(recorder), number_(number) {}

  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;

  const Chip& chip() const { return recorder_.listing().chip; }
  std::string name() const { return recorder_.core_name(number_); }
  bool computes() const { return recorder_.listing().computes; }
  Port port(Pipe pipe) const { return {number_, pipe}; }

  /// Allocates a tile in one of the core's scratchpads. Every bit starts as 1, so an unwritten
  /// float reads as NaN. Emitted code calls it `label`.
  Tile allocate(Memory memory, DType dtype, Format format, Index rows, Index columns,
                const char* label = nullptr) {
    constexpr Index largest = Index{1} << 24;
    if (memory == Memory::global || (memory == Memory::ub) == detail::is_cube_core(number_)) {
      fail(name(), " cannot allocate in ", name_of(memory));
      return {};
    }
    if (std::min(rows, columns) < 0 || std::max(rows, columns) > largest) {
      fail("a tile is ", rows, "x", columns, "; its sizes must be from 0 to ", largest);
      return {};
    }
    Scratchpad& pad = pads_[static_cast<std::size_t>(memory)];
    if (recorder_.listing().computes)
      pad.bytes.resize(static_cast<std::size_t>(chip().capacity(memory)), std::byte{0xff});
    const Index address = pad.used;
    pad.used += round_up(bytes_of_tile(format, dtype, rows, columns), line_bytes);
    Tile tile{{memory,
               number_,
               0,
               pad.bytes.data(),
               address,
               dtype,
               format,
               layout_of(format, dtype, rows, columns),
               {0, rows},
               {0, columns},
               pad.used}};
    tile.name = label;
    return tile;
  }

  /// Allocates the Scratch for functions of tiles like `strip`, whatever their types.
  void reserve_scratch(const Tile& strip) {
    const detail::Scratch shape{strip.rows(), round_up(strip.columns(), line_bytes)};
    const Tile own =
        allocate(Memory::ub, DType::u8, Format::row, 1, shape.bytes(detail::Scratch::most_strips));
    if (Transcript* const transcript = recorder_.transcript())
      transcript->scratch[number_] = {own.address, own.bytes()};
  }

  bool is_emitted() const { return recorder_.transcript() != nullptr; }

  /// Begins a section. Its loop's counter is called `name`. Both must be literals.
  Section section(const char* name, const char* title, Form form = Form::sequence) {
    Transcript* const transcript = recorder_.transcript();
    return {transcript != nullptr ? &detail::nth(transcript->cores, number_) : nullptr, name, title,
            form};
  }

  /// Lends the bytes of `pool` from `offset` on to a new tile. Any earlier lease of those bytes
  /// ends, so all that touched it must be ordered before all that touches this one.
  Tile lease(const Tile& pool, Index offset, DType dtype, Format format, Index rows,
             Index columns) {
    auto& leases = recorder_.listing().leases;
    Tile tile = pool;
    tile.address += offset;
    tile.dtype = dtype;
    tile.format = format;
    tile.layout = layout_of(format, dtype, rows, columns);
    tile.box_rows = {0, rows};
    tile.box_columns = {0, columns};
    tile.lease = static_cast<int>(leases.size());
    leases.push_back(detail::LocalAccess::Interval::of(
        {tile.address, bytes_of_tile(format, dtype, rows, columns)}));
    return tile;
  }

  /// The result is negative if too much has been allocated.
  Index free_bytes(Memory memory) const {
    if (memory == Memory::global) return chip().capacity(memory);
    return chip().capacity(memory) - pads_.at(static_cast<std::size_t>(memory)).used;
  }

  /// Fails if the tiles overflow any scratchpad.
  Status check_room() const {
    for (const Memory memory : detail::scratchpads) {
      if (free_bytes(memory) >= 0) continue;
      return invalid_value("the tiles overflow ", name_of(memory), " of ", name(), ": they need ",
                           chip().capacity(memory) - free_bytes(memory), " bytes, and ",
                           chip().name, " has ", chip().capacity(memory));
    }
    return {};
  }

  /// Records an operation, whose arithmetic `effect()` does. The effect is copied, and is called
  /// only after the whole program has passed its checks.
  template <class Effect>
  void issue(const Operation& operation, const Effect& effect) {
    detail::Listing& listing = recorder_.listing();
    if (recorder_.add(number_, operation) && listing.computes) listing.effects.emplace_back(effect);
  }

  /// Sets the flag once `from` has finished all its earlier instructions.
  void set(Pipe from, Port to, int id) {
    recorder_.add(port(from), detail::Instruction::Kind::set, {port(from), to, id});
  }
  void set(Pipe from, Pipe to, int id) { set(from, port(to), id); }

  /// Blocks `to` until the flag is set, and then clears the flag.
  void wait(Port from, Pipe to, int id) {
    recorder_.add(port(to), detail::Instruction::Kind::wait, {from, port(to), id});
  }
  void wait(Pipe from, Pipe to, int id) { wait(port(from), to, id); }

  /// Waits with the unit flag, which joins only M and FIX. The next operation of `to` follows the
  /// last operation of `from` fractal by fractal, so it may begin when that one begins.
  void unit_wait(Pipe from, Pipe to, int id) {
    if (std::min(from, to) != Pipe::cube || std::max(from, to) != Pipe::fix)
      fail("the unit flag joins only M and FIX");
    recorder_.add(port(to), detail::Instruction::Kind::unit_wait, {port(from), port(to), id});
  }

  /// Stops this vector core from issuing instructions until every vector core in `scope` has
  /// reached its barrier. A barrier orders only the work that their scalar pipes have waited for.
  /// `Program::insert_flags` has them wait for all that touches `arrays`, or else any array.
  void barrier(Scope scope = Scope::card,
               std::optional<std::span<const GlobalArray>> arrays = std::nullopt) {
    if (detail::is_cube_core(number_)) fail("only vector cores meet at a barrier");
    detail::Listing& listing = recorder_.listing();
    recorder_.add(port(Pipe::scalar), detail::Instruction::Kind::barrier, listing.barriers.size());
    listing.barriers.push_back({scope, listing.operations.size(), std::nullopt});
    if (!arrays) return;
    std::vector<int>& numbers = listing.barriers.back().arrays.emplace();
    for (const GlobalArray& array : *arrays) numbers.push_back(array.first.owner);
  }

  /// Returns the lowest flag id from `from` to `to` that has not been reserved yet. Its `meaning`
  /// is for the comments of emitted code.
  int reserve_flag(Pipe from, Port to, Transcript::Meaning meaning = {}) {
    const int id = reserved_[{from, to.core, to.pipe}]++;
    if (Transcript* const transcript = recorder_.transcript())
      transcript->meanings[detail::Flag{port(from), to, id}.key()] = meaning;
    return id;
  }

  /// Records an error, such as a component's invalid argument, for `Program::run` to return.
  template <class... Pieces>
  void fail(const Pieces&... pieces) {
    recorder_.fail(pieces...);
  }

 private:
  friend std::vector<detail::Instruction>& detail::instructions_of(Core& core);

  struct Scratchpad {
    Index used = 0;
    std::vector<std::byte> bytes;
  };

  detail::Recorder& recorder_;
  int number_;
  std::array<Scratchpad, detail::scratchpads.size()> pads_;
  std::map<std::tuple<Pipe, int, Pipe>, int> reserved_;
};

inline std::vector<detail::Instruction>& detail::instructions_of(Core& core) {
  return nth(core.recorder_.listing().cores, core.number_);
}

}  // namespace tilewright::aicore
