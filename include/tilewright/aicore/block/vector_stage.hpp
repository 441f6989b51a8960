#pragma once

#include "tilewright/aicore/block/placement.hpp"

namespace tilewright::aicore::detail {

/// Records the vector stages of one group. Each vector core takes half of a stage's rows. For each
/// strip of those it loads what is not in UB, does all the nodes, and stores what is needed later.
class VectorStages {
  using Where = Placement::Where;
  using Part = Placement::Part;

 public:
  VectorStages(Program& program, Index group, const Dataflow& flow, Placement& placement)
      : cores_{&program.vector(group, 0), &program.vector(group, 1)},
        transcript_(program.transcript()),
        flow_(flow),
        placement_(placement) {
    for (auto& rings : rings_) {
      for (const Part part : strip_parts)
        rings[part] = Ring(placement.part_of_ub(part), part != Part::passing);
    }
  }

  void record(const Stage& stage, Index number) {
    bind(stage, number);
    share_buffers(stage);
    const Node& first = node(stage[0]);
    Index extent = 0;
    for (const int own : stage)
      extent = std::max(extent, room_for(first.extent, node(own).most_extent));
    height_ = strip_lines(stage, ceil_div(extent, first.half >= 0 ? 1 : 2));
    passages_.assign(1, {{0, std::ssize(stage)}});
    if (flow_.is_binned) {
      const Passages passages(flow_, stage);
      height_ = passages.known_height(height_, *transcript_->bin);
      passages_ = passages.titled(height_, *transcript_);
    }
    if (first.half >= 0) return record_part(stage, first.half, {0, first.extent});
    if (!first.is_one_line()) {
      for (Index half = 0; half < 2; ++half)
        record_part(stage, half, even_part(first.extent, 2, half));
      return;
    }
    // Both cores keep a single row, so both compute it. The one that stores comes last, because the
    // other may load what it overwrites.
    if (std::ranges::any_of(bindings_, [](const Binding& own) { return own.in_ub && own.writes; }))
      record_part(stage, 1, {0, 1}, false);
    record_part(stage, 0, {0, 1});
  }

  void record(const Barrier& barrier) {
    for (Core* core : cores_) {
      const Section strip = begin_strip(*core);
      const auto passage = begin_passage(*core, "Wait for all the vector cores");
      core->barrier(barrier.scope, barrier.arrays);
    }
  }

 private:
  static constexpr std::array strip_parts{Part::incoming, Part::outgoing, Part::passing};

  /// All that the stage uses of one value. Positions count the stage's nodes.
  struct Binding : Operand {
    DType dtype = DType::f32;
    const Placement::Home* in_ub = nullptr;
    bool is_dying = false;  // Nothing reads it after the stage.
    bool loads = false;
    bool adds = false;
    Range written{};  // The columns, if it is cut by rows.
    Index first = 0;
    Index last = 0;
    Index last_write = -1;

    Index owner = 0;       // The binding whose buffer it uses, which may be itself.
    Index buffer_end = 0;  // For an owner, the last position that uses its buffer.
    Tile strip{};
    Ring* ring = nullptr;

    bool stores() const { return writes && in_ub == nullptr && !is_dying; }
    Part part() const { return loads ? Part::incoming : stores() ? Part::outgoing : Part::passing; }
  };

  static Section begin_strip(Core& core) {
    return core.section("strip", "Each strip of the stage");
  }

  /// In emitted code all passages share one loop, and the flags between its turns.
  static std::array<Section, 3> begin_passage(Core& core, const char* title) {
    return {core.section("passage", "Each passage of the work on this strip", Form::fenced),
            core.section("kind", "The passage is one of these", Form::choice),
            core.section("work", title)};
  }

  const Node& node(int number) const { return nth(flow_.nodes, number); }

  void bind(const Stage& stage, Index number) {
    bindings_.clear();
    bound_.assign(stage.size(), {});
    for (Index position = 0; position < std::ssize(stage); ++position) {
      const Node& own = node(nth(stage, position));
      const auto operands = flow_.operands_of(own);
      for (std::size_t i = operands.size(); i-- > 0;) {  // The result comes last.
        const Operand& operand = operands[i];
        if (operand.value < 0) continue;
        Binding& binding = binding_for(operand, position, number);
        nth(bound_, position)[i] = &binding - bindings_.data();
        binding.columns = hull(binding.columns, operand.columns);
        binding.most = larger(binding.most, operand.most);
        binding.last = binding.buffer_end = position;
        const bool is_there = intersection(binding.written, operand.columns) == operand.columns;
        const Range joined = hull(binding.written, operand.columns);
        const bool leaves_gap = joined.size > binding.written.size + operand.columns.size;
        binding.loads |= (operand.reads && !is_there) || (operand.writes && leaves_gap);
        if (!operand.writes) continue;
        binding.writes = true;
        binding.adds = own.adds;
        binding.written = joined;
        binding.last_write = position;
      }
    }
    for (Binding& binding : bindings_) {
      const bool is_strips =
          !flow_.is_external(binding) && placement_.home(binding.value).where == Where::strips;
      binding.loads &= binding.in_ub == nullptr && !is_strips;
    }
  }

  Binding& binding_for(const Operand& operand, Index position, Index stage) {
    // On a device each part of an array needs a buffer, as it may not begin at a line of another's.
    const bool shares =
        operand.cut == Cut::rows && !(flow_.is_binned && flow_.is_external(operand));
    for (Binding& own : bindings_) {
      if (own.value == operand.value && own.cut == operand.cut && own.rows == operand.rows &&
          (shares || own.columns == operand.columns))
        return own;
    }
    Binding made{operand, flow_.value_of(operand).dtype};
    made.writes = false;
    made.first = position;
    made.owner = std::ssize(bindings_);
    if (!flow_.is_external(operand)) {
      const std::optional<Tile> moved = placement_.keep_in_ub(operand.value, stage);
      const Placement::Home& home = placement_.home(operand.value);
      for (Index half = 0; moved && half < 2; ++half) {
        const Range rows = home.rows_of(half);
        if (rows.size == 0) continue;
        const Section strip = begin_strip(*nth(cores_, half));
        const auto passage = begin_passage(*nth(cores_, half), "Move a long-lived tile to UB");
        Tile to = nth(home.tiles, half);
        to.name = flow_.value_of(operand).name;
        copy(*nth(cores_, half),
             moved->slice({rows.begin - home.rows.begin, rows.size}, {0, moved->columns()}), to);
      }
      made.in_ub = home.where == Where::ub ? &home : nullptr;
      made.is_dying = home.last_stage == stage;
    }
    return bindings_.emplace_back(made);
  }

  /// Computes in place where a node is the last to use an operand of its result's type and shape.
  void share_buffers(const Stage& stage) {
    for (Index position = 0; position < std::ssize(stage); ++position) {
      const Node& own = node(nth(stage, position));
      const auto operands = flow_.operands_of(own);
      Binding& result = nth(bindings_, nth(bound_, position)[0]);
      if ((own.operation != nullptr && !own.operation->is_elementwise) || result.in_ub != nullptr ||
          result.loads || result.first != position || result.columns != operands[0].columns)
        continue;
      for (std::size_t i = 1; i < operands.size(); ++i) {
        if (operands[i].value < 0) continue;
        const Binding& input = nth(bindings_, nth(bound_, position)[i]);
        Binding& owner = nth(bindings_, input.owner);
        if (&input == &result || input.last != position || input.stores() ||
            (input.in_ub != nullptr && !input.is_dying) || input.dtype != result.dtype ||
            input.cut != result.cut || input.columns != operands[i].columns ||
            input.columns.size != result.columns.size ||
            input.room().columns != result.room().columns)
          continue;
        result.owner = input.owner;
        owner.buffer_end = result.last;
        break;
      }
    }
  }

  bool has_buffer(const Binding& binding) const {
    return binding.in_ub == nullptr && &nth(bindings_, binding.owner) == &binding;
  }

  static Operand strip_of(Operand operand, Range strip) {
    if (operand.cut == Cut::rows) operand.rows = operand.rows.part(strip.begin, strip.size);
    if (operand.cut == Cut::columns)
      operand.columns = operand.columns.part(strip.begin, strip.size);
    return operand;
  }

  static Extents room_in(const Binding& binding, Index lines) {
    Extents room = binding.room();
    if (binding.cut != Cut::none) (binding.cut == Cut::rows ? room.rows : room.columns) = lines;
    return room;
  }

  Index bytes_in(const Binding& binding, Index lines) const {
    const auto [rows, columns] = room_in(binding, lines);
    return rows * placement_.pitch_in_ub(binding.dtype, columns) * element_bytes(binding.dtype);
  }

  /// Returns whether a device could compute each node's strip in the Scratch.
  bool fits_scratch(const Stage& stage, Index lines) const {
    for (Index position = 0; flow_.is_binned && position < std::ssize(stage); ++position) {
      const Node& own = node(nth(stage, position));
      const auto operands = flow_.operands_of(own);
      const Index strips = scratch_strips(flow_, own);
      for (std::size_t i = 0; strips > 0 && i < operands.size(); ++i) {
        if (operands[i].value < 0) continue;
        const Binding& binding = nth(bindings_, nth(bound_, position)[i]);
        const Extents room = binding.in_ub != nullptr ? binding.in_ub->room : binding.room();
        if (Scratch{lines, placement_.pitch_in_ub(binding.dtype, room.columns)}.bytes(strips) >
            placement_.scratch_bytes())
          return false;
      }
    }
    return true;
  }

  /// Returns the tallest strip with which each part of UB could hold two strips' buffers, so that
  /// loads and stores overlap the arithmetic. Strips are then made equal.
  Index strip_lines(const Stage& stage, Index lines) const {
    const auto fits = [&](Index count) {
      return fits_scratch(stage, count) && std::ranges::all_of(bindings_, [&](const Binding& own) {
               Index bytes = 0;
               for (const Binding& other : bindings_) {
                 if (has_buffer(other) && other.part() == own.part() && other.first <= own.first &&
                     own.first <= other.buffer_end)
                   bytes += bytes_in(other, count);
               }
               const Index room = placement_.part_of_ub(own.part()).size;
               // Small operands, such as a number for each row, do not halve the strip.
               return bytes <= (own.part() == Part::passing ? room : room / 2 + room / 32);
             });
    };
    // Each height is another text in emitted code, so there they are fewer.
    Index strips = 1;
    while (strips < lines && !fits(ceil_div(lines, strips)))
      strips += flow_.is_binned ? strips : ceil_div(strips, 2);
    return ceil_div(lines, strips);
  }

  void record_part(const Stage& stage, Index half, Range lines, bool stores = true) {
    Core& core = *nth(cores_, half);
    for (Index done = 0; done < lines.size; done += height_) {
      const Range strip = lines.part(done, height_);
      const Section own = begin_strip(core);
      for (const auto& [positions, title] : passages_) {
        const auto passage = begin_passage(core, title);
        for (Index position = positions.begin; position < positions.end(); ++position)
          record_node(stage, position, half, strip, stores);
      }
    }
  }

  void record_node(const Stage& stage, Index position, Index half, Range strip, bool stores) {
    Core& core = *nth(cores_, half);
    for (Binding& binding : bindings_) {
      if (binding.first == position) open(binding, half, strip);
    }
    compute(core, node(nth(stage, position)), nth(bound_, position), strip);
    for (Binding& binding : bindings_) {
      if (stores && binding.stores() && binding.last_write == position) store(core, binding, strip);
      if (has_buffer(binding) && binding.buffer_end == position)
        binding.ring->release(binding.strip.address);
    }
  }

  /// Finds a binding's strip in UB, or makes room for it and loads it.
  void open(Binding& binding, Index half, Range lines) {
    const Operand strip = strip_of(binding, lines);
    const Index most = flow_.is_binned ? height_ : lines.size;
    if (binding.in_ub != nullptr) {
      binding.strip = binding.in_ub->at(strip.rows, strip.columns, half);
      if (flow_.is_binned) binding.strip = binding.strip.with_room_for(room_in(binding, most).rows);
    } else if (has_buffer(binding)) {
      binding.strip =
          placement_.lease_in_ub(half, take(binding, half, bytes_in(binding, most)), binding.dtype,
                                 room_in(binding, most), {strip.rows.size, strip.columns.size});
    } else {
      binding.strip = nth(bindings_, binding.owner).strip;
    }
    binding.strip.name = flow_.value_of(binding).name;
    if (!binding.loads) return;
    Core& core = *nth(cores_, half);
    placement_.for_each_piece(strip, [&](const Tile& piece, Range rows) {
      copy(core, piece, binding.strip.slice(rows, {0, piece.columns()}));
    });
  }

  /// Takes room for a strip from the binding's own part of UB, or else from any other.
  Index take(Binding& binding, Index half, Index bytes) {
    for (const Part part : {binding.part(), Part::passing, Part::incoming, Part::outgoing}) {
      binding.ring = &nth(rings_, half)[part];
      if (const std::optional<Index> address = binding.ring->take(bytes)) return *address;
    }
    binding.ring = &placement_.spare_ub();
    if (const std::optional<Index> address = binding.ring->take(bytes)) return *address;
    refuse_overflow(*nth(cores_, half), Memory::ub,
                    "beside the others, the smallest strip of one needs", bytes);
  }

  void store(Core& core, const Binding& binding, Range lines) {
    Operand strip = strip_of(binding, lines);
    const Index left = strip.columns.begin;
    if (binding.cut == Cut::rows) strip.columns = binding.written;
    placement_.for_each_piece(strip, [&](const Tile& piece, Range rows) {
      const Tile from = binding.strip.slice(rows, {strip.columns.begin - left, piece.columns()});
      (binding.adds ? add_out : copy)(core, from, piece);
    });
  }

  void compute(Core& core, const Node& own, const std::array<Index, most_arguments>& bound,
               Range lines) {
    const auto operands = flow_.operands_of(own);
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const Operand& operand = operands[i];
      arguments_[i] = {{}, operand.number, false};
      if (operand.value < 0) continue;
      const Binding& binding = nth(bindings_, bound[i]);
      const Range columns =
          operand.cut == Cut::rows
              ? Range{operand.columns.begin - binding.columns.begin, operand.columns.size}
              : Range{0, binding.strip.columns()};
      arguments_[i] = {binding.strip.slice({0, binding.strip.rows()}, columns),
                       std::nullopt,
                       operand.reads,
                       operand.writes,
                       {operand.most.rows == 1 && operands[0].most.rows > 1,
                        operand.most.columns == 1 && operands[0].most.columns > 1}};
    }
    if (own.operation != nullptr)
      return execute(core, *own.operation, std::span(arguments_).first(operands.size()),
                     lines.begin);
    if (!arguments_[0].tile.is_same_box(arguments_[1].tile))
      copy(core, arguments_[1].tile, arguments_[0].tile);
  }

  std::array<Core*, 2> cores_;
  Transcript* transcript_;
  const Dataflow& flow_;
  Placement& placement_;
  std::array<std::array<Ring, strip_parts.size()>, 2> rings_;

  std::vector<Binding> bindings_;
  std::vector<std::array<Index, most_arguments>> bound_;  // Each node's operands' bindings.
  std::array<Argument, most_arguments> arguments_;
  Index height_ = 1;  // Of the stage's strips.
  std::vector<Passage> passages_;
};

}  // namespace tilewright::aicore::detail
