#pragma once

#include "tilewright/aicore/block/dataflow.hpp"
#include "tilewright/aicore/block/formula.hpp"
#include "tilewright/aicore/launch/arrays.hpp"
#include "tilewright/core/scope_exit.hpp"
#include "tilewright/kernel/tile_transfers.hpp"

namespace tilewright::aicore::detail {

/// A tile program's tile. The model's own Tile is a place in one of the chip's memories.
using Handle = tilewright::Tile;

/// The CPU's worker in its planning pass. It gives out tiles that have addresses but no memory, and
/// checks their shapes and lifetimes.
using Checker = kernel::TileTransfers<Targets<arch::Portable>>;

/// The part of a chip's worker that turns tiles and views into the values of a Dataflow.
///
/// A tile that is overwritten whole becomes a new value. One step of a loop then need not wait for
/// the last to finish with the tile.
class TileValues : protected Checker {
  using Access = tilewright::detail::TileAccess;

 public:
  using Checker::is_running, Checker::is_sizing, Checker::list, Checker::steps;

  Handle tile(Index rows, Index columns) { return adopt(Checker::tile(rows, columns)); }

  View<void> buffer(Index rows, Index columns, DType dtype) {
    const View<void> own = Checker::buffer(rows, columns, dtype);
    adopt(scratch_tiles_, Access::span(own).array);
    return own;
  }

  Handle state(Index rows, Index columns) {
    const Handle own = Checker::state(rows, columns);
    if (!continues_ || std::ssize(*states_) < tally_.states) adopt(*states_, elements(own));
    return own;
  }

 protected:
  /// One allocation of a tile or a buffer.
  struct Record {
    Index address;
    Index row_bytes;
    DType dtype;
    int value;
    Range written_rows{};
    Range written_columns{};

    int last_product = -1;  // The product that wrote it, if nothing has used it since.
    std::optional<std::pair<Operand, Operand>> converted{};  // A part, and its copy for the cube.
  };

  TileValues(GlobalArrays& arrays, Index card)
      : Checker(kernel::detail::Pass::plan, Isa::portable), arrays_(arrays), card_(card) {}

  Handle adopt(const Handle& made) {
    adopt(scratch_tiles_, elements(made));
    return made;
  }

  /// A part of a Record.
  struct Located {
    Record* record;  // Null if the part is empty.
    Operand operand;
  };

  Located locate(const Handle& own) {
    require_live(own);
    return locate(elements(own).data(), own.height(), own.width());
  }

  template <class T>
  bool is_buffer(const View<T>& view) const {
    return scratch_.holds(Access::span(view).array.data());
  }

  Operand read(const Located& own) {
    if (own.record != nullptr) own.record->last_product = -1;
    return own.operand;
  }

  Operand read(const Handle& own) { return read(locate(own)); }

  bool replaces_all(const Located& own) const {
    const auto covers = [](Range part, Range all) { return hull(part, all) == part; };
    return covers(own.operand.rows, own.record->written_rows) &&
           covers(own.operand.columns, own.record->written_columns);
  }

  /// Returns the operand for a node that overwrites a tile, or that `updates` it. Ask for the
  /// node's inputs first.
  Operand write(Located own, bool updates = false, std::optional<DType> dtype = std::nullopt) {
    if (own.record == nullptr) return own.operand;
    Record& record = *own.record;
    const Operand old{record.value, record.written_rows, record.written_columns};
    const DType type = dtype.value_or(record.dtype);
    const bool is_new = !updates && replaces_all(own);
    if (is_new || flow_.value_of(old).dtype != type)
      record.value = flow_.temporary(type, 0, 0).value;
    if (!is_new && record.value != old.value) add_copy({record.value, old.rows, old.columns}, old);
    record.written_rows = hull(record.written_rows, own.operand.rows);
    record.written_columns = hull(record.written_columns, own.operand.columns);
    record.last_product = -1;
    record.converted.reset();
    own.operand.value = record.value;
    own.operand.reads = updates;
    own.operand.writes = true;
    return own.operand;
  }

  Operand write(const Handle& own, bool updates = false) { return write(locate(own), updates); }

  /// Says that a tile's elements are no longer needed.
  void discard(const Handle& own) {
    const Located place = locate(own);
    if (place.record == nullptr || !replaces_all(place)) return;
    write(place);
    place.record->written_rows = place.record->written_columns = {};
  }

  /// Returns some runs of an array's rows, one below the other.
  Operand external(const GlobalArray& array, std::span<const Range> runs, Range columns) {
    const Index first = std::ssize(flow_.pieces);
    const Index height = array.first.rows();
    for (Range rest : runs) {
      for (Range own; rest.size > 0; rest = rest.part(own.size, rest.size)) {
        own = Range{0, height}.part(rest.begin % height, rest.size);
        flow_.pieces.push_back(array.matrix(rest.begin / height).slice(own, columns));
      }
    }
    return flow_.external(first, array.first.dtype, columns.size);
  }

  Operand external(const AnyArray& array, Range rows, Range columns, bool writes = false) {
    return external(arrays_.place(array, writes, card_), {&rows, 1}, columns);
  }

  /// Returns runs of a view's rows, which count from its first.
  template <class T>
  Operand external(const View<T>& view, std::vector<Range> runs, bool writes) {
    const auto& span = Access::span(view);
    require(!is_buffer(view), "on a chip, a buffer cannot be gathered from or scattered to");
    for (Range& run : runs) run.begin += span.rows.begin;
    return external(arrays_.place(span.array, writes, card_), runs, span.columns);
  }

  template <class T>
  Operand operand_of(const View<T>& view, bool writes) {
    if (!is_buffer(view)) return external(view, {{0, view.height()}}, writes);
    const auto& span = Access::span(view);
    const Located own =
        locate(view.height() > 0 ? span.row(0).address(0) : nullptr, view.height(), view.width());
    return writes ? write(own) : read(own);
  }

  static std::vector<Range> runs_of(IndexList rows) {
    std::vector<Range> runs;
    for (Index i = 0; i < rows.size; ++i) {
      if (runs.empty() || runs.back().end() != rows[i]) runs.push_back({rows[i], 0});
      ++runs.back().size;
    }
    return runs;
  }

  /// Adds a vector node, which is cut along its result's rows. A single row is repeated.
  Operand add_node(const VectorOperation* operation, Operand result,
                   std::initializer_list<Operand> inputs, bool adds = false) {
    if (result.empty()) return result;
    if (!std::exchange(result.writes, true)) result.reads = false;
    const Index extent = result.cut == Cut::rows ? result.rows.size : result.columns.size;
    std::array<Operand, most_arguments> operands{result};
    std::size_t count = 1;
    for (Operand input : inputs) {
      if (input.cut == Cut::rows && result.cut == Cut::rows && input.rows.size == 1 && extent > 1)
        input.cut = Cut::none;
      operands[count++] = input;
    }
    flow_.add({.kind = Node::Kind::vector,
               .operation = operation,
               .extent = extent,
               .half = half_,
               .adds = adds},
              std::span(operands).first(count));
    operations_ += 2 + real(result.rows.size * result.columns.size) / 8192;
    return {result.value, result.rows, result.columns};
  }

  /// Copies an operand, and casts it. It may be a number, or broadcast.
  Operand add_copy(const Operand& to, const Operand& from) {
    const bool is_same =
        from.value >= 0 && from.rows.size == to.rows.size && from.columns.size == to.columns.size;
    return add_node(is_same ? nullptr : &broadcasting(), to, {from});
  }

  Operand converted(const Operand& from, DType dtype = DType::f32) {
    return add_copy(flow_.temporary(dtype, from.rows.size, from.columns.size), from);
  }

  Operand result_of(const VectorOperation& operation, Index rows, Index columns,
                    std::initializer_list<Operand> inputs) {
    return add_node(&operation, flow_.temporary(DType::f32, rows, columns), inputs);
  }

  static Operand number(f32 value) { return {.number = value}; }

  /// Emitted code loads the numbers that the host knows, as a device has no quick way to make them.
  Operand in_global_memory(const std::vector<f32>& numbers, bool is_column) {
    const Tile& own = flow_.pieces.emplace_back(arrays_.constants(numbers, is_column));
    return flow_.external(std::ssize(flow_.pieces) - 1, DType::f32, own.columns());
  }

  /// Names a tile's present value in emitted code. The name must be a literal.
  Handle labelled(const char* name, const Handle& own) {
    if (!arrays_.are_emitted()) return own;
    const Operand part = locate(own).operand;
    flow_.labels.try_emplace({part.value, part.columns.begin}, name);
    return own;
  }

  /// New nodes have this heading in emitted code, while the result lives. It must be a literal.
  [[nodiscard]] auto under_heading(const char* heading) {
    return tilewright::detail::ScopeExit(
        [this, outer = std::exchange(flow_.heading, heading)] { flow_.heading = outer; });
  }

  const VectorOperation& keep(VectorOperation operation) {
    return *own_operations_.emplace_back(std::make_shared<VectorOperation>(std::move(operation)));
  }

  /// Returns the formula of an epilogue, or of a tree whose tiles it appends to `leaves`.
  template <class E>
  static Formula formula_of(const E& tree, std::vector<Handle>& leaves) {
    std::optional<Formula> formula = Formula::of(tree, [&](const std::same_as<Handle> auto& leaf) {
      leaves.push_back(leaf);
      return static_cast<int>(leaves.size()) - 1;
    });
    require(formula.has_value(),
            "on a chip, a tile program's expressions cannot reduce, or have nodes of your own");
    return std::move(*formula);
  }

  /// Adds the nodes of a formula, whose arrays it sees at `place`. `inputs` are its sums or its
  /// leaves. The result goes to `to`, if that is given.
  Operand apply_formula(const Formula& formula, std::span<const Operand> inputs, const Place& place,
                        const Handle* to = nullptr) {
    using Kind = Formula::Kind;
    own_operations_.insert(own_operations_.end(), formula.own_operations.begin(),
                           formula.own_operations.end());
    std::vector<Operand> values;
    for (const Formula::Step& step : formula.steps) {
      const auto input = [&](std::size_t i) { return nth(values, step.inputs[i]); };
      if (step.kind == Kind::sums || step.kind == Kind::leaf) {
        values.push_back(nth(inputs, step.which));
      } else if (step.kind == Kind::number) {
        values.push_back(number(step.number));
      } else if (step.kind == Kind::load) {
        values.push_back(converted(array_at(nth(formula.arrays, step.which), place)));
      } else if (step.kind == Kind::store) {
        add_copy(array_at(nth(formula.arrays, step.which), place), input(0));
        values.push_back(input(0));
      } else if (step.kind == Kind::call) {
        const Handle* const own =
            &step == &formula.steps.back() ? std::exchange(to, nullptr) : nullptr;
        values.push_back(call_step(step, values, own));
      } else {
        const bool down = step.kind == Kind::row_index;
        values.push_back(indices(down ? place.rows : place.columns, down));
      }
    }
    return to != nullptr ? add_copy(write(*to), values.back()) : values.back();
  }

  /// Forgets the last item's tiles. Its states are those of `slot`, which a later item may
  /// continue.
  void begin_item(const schedule::WorkItem& work, const Item& item, Index slot) {
    kernel::detail::WorkerAccess::begin(*this, work, item, std::nullopt);
    scratch_tiles_.clear();
    flow_.first_nodes.push_back(std::ssize(flow_.nodes));
    states_ = &slots_of_states_[slot];
  }

  GlobalArrays& arrays_;
  Index card_;
  Dataflow flow_;
  int half_ = -1;          ///< The vector core that does all new nodes, or -1 if both share them.
  double operations_ = 0;  ///< About how many the nodes so far will record.

 private:
  /// Tiles are made and freed as a stack, so a new one ends all at its address and above.
  void adopt(std::vector<Record>& records, const AnyArray& made) {
    const auto address = reinterpret_cast<Index>(made.data());
    while (!records.empty() && records.back().address >= address) records.pop_back();
    const Index stride = made.rows() > 1 ? made.layout().stride(1) : made.columns();
    if (made.layout().empty()) return;
    records.push_back({address, stride * element_bytes(made.dtype()), made.dtype(),
                       flow_.temporary(made.dtype(), 0, 0).value});
  }

  Located locate(const void* first, Index rows, Index columns) {
    if (rows == 0 || columns == 0) return {nullptr, {-1, {0, rows}, {0, columns}}};
    std::vector<Record>& records = state_.holds(first) ? *states_ : scratch_tiles_;
    const auto address = reinterpret_cast<Index>(first);
    const auto next = std::ranges::upper_bound(records, address, {}, &Record::address);
    require(next != records.begin(), "a tile or a buffer is used outside the item that made it");
    Record& record = *std::prev(next);
    const Index offset = address - record.address;
    return {&record,
            {record.value,
             {offset / record.row_bytes, rows},
             {offset % record.row_bytes / element_bytes(record.dtype), columns}}};
  }

  Operand array_at(const epilogue::Operand& own, const Place& place) {
    const AnyArray& array = own.array;
    arrays_.declare(std::string(own.name), array);
    Range rows = array.rows() == 1 ? Range{0, 1} : place.rows;
    rows.begin += array.layout().batch_number(place.batch) * array.rows();
    return external(array, rows, array.columns() == 1 ? Range{0, 1} : place.columns, own.written);
  }

  Operand indices(Range range, bool down) {
    if (!arrays_.are_emitted() || range.size == 0)
      return result_of(numbering(), down ? range.size : 1, down ? 1 : range.size,
                       {number(f32(range.begin))});
    std::vector<f32> numbers;
    for (Index i = range.begin; i < range.end(); ++i) numbers.push_back(f32(i));
    return converted(in_global_memory(numbers, down));
  }

  Operand call_step(const Formula::Step& step, std::span<const Operand> values, const Handle* to) {
    std::array<Operand, 3> inputs;
    Shape shape{1, 1};
    std::size_t count = 0;
    for (; count < inputs.size() && step.inputs[count] >= 0; ++count) {
      inputs[count] = nth(values, step.inputs[count]);
      shape = {std::max(shape.rows, inputs[count].rows.size),
               std::max(shape.columns, inputs[count].columns.size)};
    }
    const Operand result =
        to != nullptr ? write(*to) : flow_.temporary(DType::f32, shape.rows, shape.columns);
    if (count == 1) return add_node(step.operation, result, {inputs[0]});
    if (count == 2) return add_node(step.operation, result, {inputs[0], inputs[1]});
    return add_node(step.operation, result, {inputs[0], inputs[1], inputs[2]});
  }

  std::vector<Record> scratch_tiles_;
  std::map<Index, std::vector<Record>> slots_of_states_;
  std::vector<Record>* states_ = nullptr;
  std::vector<std::shared_ptr<const VectorOperation>> own_operations_;
};

}  // namespace tilewright::aicore::detail
