#pragma once

#include "tilewright/aicore/block/binning.hpp"
#include "tilewright/aicore/block/pipelining.hpp"
#include "tilewright/aicore/block/ub_homes.hpp"

namespace tilewright::aicore::detail {

/// Gives each temporary of a Dataflow a home, from its first stage to its last. What does not fit
/// or cannot be reached on the cores lives in GM, and passes through them a strip at a time.
class Placement {
  using Kind = Node::Kind;

 public:
  enum class Where : std::uint8_t {
    strips,  ///< One vector stage makes it and uses it up, so only a strip of it exists at a time.
    ub,      ///< Each vector core has half of its rows, or a copy of its only row.
    l1,      ///< The vector cores write it there, as an operand of the cube.
    global,
  };

  struct Home {
    Where where = Where::global;
    Range rows{};  ///< The part of the value that is ever used.
    Range columns{};
    Extents room{};
    Index last_stage = -1;
    std::array<Tile, 2> tiles{};  ///< In UB, each core's. Otherwise only the first.

    /// Returns the rows that a vector core has in UB.
    Range rows_of(Index half) const {
      const Range own = room.rows == 1 ? Range{0, 1} : even_part(rows.size, 2, half);
      return rows.part(own.begin, own.size);
    }

    Tile at(Range down, Range across, Index half = 0) const {
      const Index top = where == Where::ub ? rows_of(half).begin : rows.begin;
      return nth(tiles, half)
          .slice({down.begin - top, down.size}, {across.begin - columns.begin, across.size});
    }
  };

  /// The parts of UB for strips: on their way in, on their way out, and in between.
  enum Part : std::uint8_t { incoming, outgoing, passing };

  /// `l1_room` are the bytes of L1 that the cube's own loads do not need. The cube writes
  /// `block_rows` of a product at a time.
  Placement(Program& program, Index group, const Dataflow& flow, std::span<const Stage> stages,
            const Tile& l1, Range l1_room, Index block_rows)
      : program_(program),
        group_(group),
        flow_(flow),
        usage_(flow.values.size()),
        l1_pool_(l1),
        l1_(l1_room) {
    for (Index stage = 0; stage < std::ssize(stages); ++stage) {
      for (const int node : nth(stages, stage)) note(nth(flow.nodes, node), stage, block_rows);
    }
    for (Index half = 0; half < 2; ++half)
      nth(ub_pools_, half) = whole_scratchpad(program.vector(group, half), Memory::ub);
    divide_ub();
  }

  Range part_of_ub(Part part) const { return parts_[part]; }
  Index scratch_bytes() const { return scratch_bytes_; }

  /// Returns the room for homes, for a strip that fits nowhere else.
  Ring& spare_ub() {
    ub_.give_up_slots();
    return ub_.large();
  }

  /// On a device, each row in UB begins at a line, and a cast is quickest between equal pitches.
  Index pitch_in_ub(DType dtype, Index columns) const {
    if (!flow_.is_binned) return columns;
    return round_up(columns,
                    std::max(line_bytes / element_bytes(dtype), columns > 1 ? fractal_lines : 1));
  }

  Tile lease_in_ub(Index half, Index address, DType dtype, Extents room, Extents used) {
    return program_.vector(group_, half)
        .lease(nth(ub_pools_, half), address, dtype, Format::row, room.rows,
               pitch_in_ub(dtype, room.columns))
        .slice({0, used.rows}, {0, used.columns});
  }

  /// On a device, a tile in L1 must be whole tiles of L0.
  Extents room_in_l1(Extents room) const {
    if (!flow_.is_binned) return room;
    return {room_for(room.rows, fractal_lines), room_for(room.columns, fractal_lines)};
  }

  /// Returns the home of a temporary, and finds one at its first use.
  const Home& home(int value) {
    const auto [found, is_new] = homes_.try_emplace(value);
    if (is_new) place(value, found->second);
    return found->second;
  }

  /// Frees the homes of the values that a stage was the last to use.
  void finish(const Stage& stage, Index number) {
    for (const int node : stage) {
      for (const Operand& operand : flow_.operands_of(nth(flow_.nodes, node))) {
        if (operand.value < 0 || nth(usage_, operand.value).last_stage != number) continue;
        if (const auto found = homes_.find(operand.value); found != homes_.end()) {
          release(found->second);
          homes_.erase(found);
        }
      }
    }
  }

  /// Calls `function(tile, rows)` for each piece of an operand in GM or L1, as Dataflow does.
  void for_each_piece(const Operand& operand, const auto& function) {
    if (flow_.is_external(operand)) return flow_.for_each_piece(operand, function);
    function(home(operand.value).at(operand.rows, operand.columns), Range{0, operand.rows.size});
  }

  /// For an operand in GM that many products read and that nothing writes meanwhile, such as a
  /// block of queries: moves it to L1 if there is room, and returns where it must be copied from.
  std::optional<Tile> keep_in_l1(int value, Index stage) {
    const Usage& usage = nth(usage_, value);
    const Home& old = home(value);
    if (old.where != Where::global || usage.cube_reads < 3 || usage.last_other_stage > stage)
      return std::nullopt;
    const Home before = old;
    if (!place_in_l1(before.tiles[0].dtype, homes_[value])) return std::nullopt;
    release(before);
    return before.tiles[0];
  }

  /// Likewise moves a long-lived value to UB, if there was no room at first. That is usual for an
  /// item's state, which begins before the last item's ends.
  std::optional<Tile> keep_in_ub(int value, Index stage) {
    constexpr Index least_stages = 8;
    const Usage& usage = nth(usage_, value);
    const Home& old = home(value);
    if (old.where != Where::global || usage.is_product || stage == usage.first_stage ||
        usage.last_stage - stage < least_stages)
      return std::nullopt;
    // A column lacks room so seldom that emitted code would have no text for its move.
    if (flow_.is_binned && old.room.columns == 1) return std::nullopt;
    const Home before = old;
    if (!place_in_ub(usage, before.tiles[0].dtype, homes_[value])) return std::nullopt;
    release(before);
    return before.tiles[0];
  }

 private:
  struct Usage {
    Range rows{};
    Range columns{};
    Extents most{};
    Index first_stage = -1;
    Index last_stage = -1;
    Index last_other_stage = -1;  // The last that does anything but multiply it.
    Index cube_reads = 0;
    bool is_product = false;
    bool is_read_in_ub = false;
    bool splits_evenly = true;  // Whether each vector core only ever needs its own half.

    Extents room() const { return Operand{.rows = rows, .columns = columns, .most = most}.room(); }
  };

  /// Buffers in GM of one type and shape, in the order in which they were freed.
  using Shelf = std::deque<Tile>;

  void note(const Node& node, Index stage, Index block_rows) {
    for (const Operand& operand : flow_.operands_of(node).subspan(node.holds ? 1 : 0)) {
      if (operand.value < 0 || flow_.is_external(operand)) continue;
      Usage& usage = nth(usage_, operand.value);
      if (usage.first_stage < 0) usage = {operand.rows, operand.columns, operand.most, stage};
      usage.last_stage = stage;
      const bool is_one_row = operand.room().rows == 1;
      usage.splits_evenly &= operand.rows == usage.rows && is_one_row == (usage.room().rows == 1);
      if (node.kind == Kind::vector) {
        usage.is_read_in_ub |= operand.reads;
        usage.splits_evenly &=
            node.half < 0 && !node.adds &&
            operand.cut == (is_one_row && !node.is_one_line() ? Cut::none : Cut::rows);
      } else if (operand.writes) {
        usage.is_product = true;
        // A device gives each vector core half of a block.
        usage.splits_evenly &= !node.adds && !is_one_row && operand.most.rows <= block_rows;
      }
      if (node.kind == Kind::product && !operand.writes) {
        ++usage.cube_reads;
      } else {
        usage.last_other_stage = stage;
      }
      usage.rows = hull(usage.rows, operand.rows);
      usage.columns = hull(usage.columns, operand.columns);
      usage.most = larger(usage.most, operand.most);
    }
  }

  void place(int value, Home& own) {
    const Usage& usage = nth(usage_, value);
    const DType dtype = nth(flow_.values, value).dtype;
    const Chip& chip = program_.chip();
    own = {Where::global, usage.rows, usage.columns, usage.room(), usage.last_stage};
    if (usage.cube_reads > 0) {
      // Emitted code goes through GM, as PTO's copy from UB to L1 does not make fractals.
      if (chip.ub_to_l1 > 0 && !flow_.is_binned && !usage.is_product && !usage.is_read_in_ub &&
          place_in_l1(dtype, own))
        return;
    } else if (usage.first_stage == usage.last_stage && !usage.is_product) {
      own.where = Where::strips;
      return;
    } else if (place_in_ub(usage, dtype, own)) {
      return;
    }
    own.tiles[0] = take_buffer(dtype, own.room).slice({0, own.rows.size}, {0, own.columns.size});
  }

  /// Homes get a third of UB, or room for five products if those come straight from the cube.
  /// Strips then mostly go out, and few come in.
  void divide_ub() {
    const Index all = program_.chip().capacity(Memory::ub) - reserve_scratch();
    Index homes = all / 3;
    for (std::size_t value = 0; value < usage_.size(); ++value) {
      const Usage& usage = usage_[value];
      const Index bytes = half_bytes(usage, flow_.values[value].dtype);
      if (usage.is_product && suits_ub(usage) && bytes <= all / 3)
        homes = std::max(homes, std::min(5 * bytes + all / 31, all - all * 6 / 31));
    }
    // In emitted code the cube's operands go through GM, so strips also need room to come in.
    if (flow_.is_binned) homes = std::min(homes, all * 2 / 3);
    const bool is_fed = homes > all / 2 && !flow_.is_binned;
    const Index unit = round_down((all - homes) / (is_fed ? 6 : 4), line_bytes);
    const std::array sizes{is_fed ? unit : 2 * unit, is_fed ? 4 * unit : unit, unit};
    Index used = 0;
    for (std::size_t part = 0; part < sizes.size(); used += sizes[part++])
      parts_[part] = {used, sizes[part]};
    ub_ = UbHomes({used, all - used});
  }

  /// Emitted code has the end of UB as its Scratch. Returns those bytes.
  Index reserve_scratch() {
    if (!flow_.is_binned) return 0;
    const Index all = program_.chip().capacity(Memory::ub);
    scratch_bytes_ = round_up(all / 7, line_bytes);
    for (const Node& node : flow_.nodes) {
      if (node.kind != Kind::vector) continue;
      for (const Operand& own : flow_.operands_of(node)) {
        const Index row =
            Scratch{1, round_up(own.room().columns, line_bytes)}.bytes(scratch_strips(flow_, node));
        if (own.cut != Cut::columns) scratch_bytes_ = std::clamp(row, scratch_bytes_, all / 2);
      }
    }
    for (const Tile& pool : ub_pools_)
      program_.transcript()->scratch[pool.owner] = {all - scratch_bytes_, scratch_bytes_};
    return scratch_bytes_;
  }

  Index half_bytes(const Usage& usage, DType dtype) const {
    const auto [rows, columns] = usage.room();
    return ceil_div(rows, 2) * pitch_in_ub(dtype, columns) * element_bytes(dtype);
  }

  bool suits_ub(const Usage& usage) const {
    return usage.splits_evenly && usage.cube_reads == 0 &&
           (!usage.is_product || program_.chip().l0c_to_ub > 0);
  }

  bool place_in_ub(const Usage& usage, DType dtype, Home& own) {
    const Index bytes = half_bytes(usage, dtype);
    if (!suits_ub(usage) || bytes * (usage.is_product ? 4 : 3) > 2 * ub_.large().size())
      return false;
    const std::optional<Index> address =
        usage.is_product ? ub_.take_for_product(bytes) : ub_.take(bytes);
    if (!address) return false;
    own.where = Where::ub;
    for (Index half = 0; half < 2; ++half) {
      const Extents used{own.rows_of(half).size, own.columns.size};
      const Extents room =
          flow_.is_binned ? Extents{ceil_div(own.room.rows, 2), own.room.columns} : used;
      nth(own.tiles, half) = lease_in_ub(half, *address, dtype, room, used);
    }
    return true;
  }

  bool place_in_l1(DType dtype, Home& own) {
    const auto [rows, columns] = room_in_l1(own.room);
    const Index bytes = bytes_of_tile(Format::zN, dtype, rows, columns);
    const auto address = 2 * bytes <= l1_.size() ? l1_.take(bytes) : std::nullopt;
    if (!address) return false;
    own.where = Where::l1;
    own.tiles[0] = program_.cube(group_)
                       .lease(l1_pool_, *address, dtype, Format::zN, rows, columns)
                       .slice({0, own.rows.size}, {0, own.columns.size});
    return true;
  }

  Shelf& shelf_for(DType dtype, Extents room) {
    return shelves_[{dtype, round_up(room.rows, fractal_lines), room.columns}];
  }

  /// A buffer is reused only after two later ones were freed, as its readers may lag behind.
  Tile take_buffer(DType dtype, Extents room) {
    Shelf& shelf = shelf_for(dtype, room);
    if (shelf.size() < 3) {
      // In emitted code, the buffers of one name share a pointer.
      const std::string name = flow_.is_binned ? "buffers of " + std::to_string(room.columns) +
                                                     " " + std::string(name_of(dtype))
                                               : "a buffer of " + program_.cube(group_).name();
      const GlobalArray array = program_.allocate(
          name, dtype, Format::row,
          ArrayLayout(std::array{round_up(room.rows, fractal_lines), room.columns}), 1,
          program_.card_of(group_));
      shelf.push_front(array.first);
    }
    Tile buffer = shelf.front();
    shelf.pop_front();
    buffer.box_rows.size = room.rows;
    buffer.box_columns.size = room.columns;
    return buffer;
  }

  void release(const Home& own) {
    const Tile& tile = own.tiles[0];
    if (own.where == Where::ub) ub_.release(tile.address);
    if (own.where == Where::l1) l1_.release(tile.address);
    if (own.where == Where::global) shelf_for(tile.dtype, own.room).push_back(tile);
  }

  Program& program_;
  Index group_;
  const Dataflow& flow_;
  std::vector<Usage> usage_;
  std::unordered_map<int, Home> homes_;
  std::array<Tile, 2> ub_pools_;
  std::array<Range, 3> parts_;
  UbHomes ub_;
  Index scratch_bytes_ = 0;
  Tile l1_pool_;
  Ring l1_;
  std::map<std::tuple<DType, Index, Index>, Shelf> shelves_;
};

}  // namespace tilewright::aicore::detail
