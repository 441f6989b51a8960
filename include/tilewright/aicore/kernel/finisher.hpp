#pragma once

#include "tilewright/aicore/block/staged.hpp"
#include "tilewright/aicore/kernel/product.hpp"
#include "tilewright/aicore/tile/vector.hpp"

namespace tilewright::aicore::detail {

/// Calls a product's `on_finished` when every row of a block has been written.
class Completion {
 public:
  Completion(const Product& product, const Place& block)
      : product_(&product),
        block_(block),
        rows_left_(product.on_finished ? std::make_shared<Index>(block.rows.size) : nullptr) {}

  /// Counts `rows` more rows as written, once `writer` has run its earlier operations.
  void count(const Endpoint& writer, Index rows) const {
    if (!rows_left_) return;
    writer.core->issue({"callback", writer.pipe, 0, {}, {}}, [*this, rows] {
      if ((*rows_left_ -= rows) == 0) product_->on_finished(block_);
    });
  }

 private:
  const Product* product_;
  Place block_;
  std::shared_ptr<Index> rows_left_;
};

/// Records a vector core's part of a product. It adds up partial sums, applies the epilogue and
/// writes the output, one strip of rows at a time.
class Finisher {
 public:
  /// The epilogues need `slots` strips at once. With the rings and scratch, they take about 112 KiB
  /// of UB.
  Finisher(Core& core, DType sums, Index width, Index slots)
      : core_(core),
        total_(core.allocate(
            Memory::ub, sums, Format::row,
            std::max<Index>(
                7 * 4096 / (6 + Scratch::most_strips + slots) / round_up(width, line_bytes), 1),
            width, "total")),
        incoming_(core, Pipe::mte2, Pipe::vector, 4, [&] { return allocate_strip("incoming"); }),
        outgoing_(core, Pipe::vector, Pipe::mte3, 2, [&] { return allocate_strip("outgoing"); }) {
    for (slots_.push_back(total_); std::ssize(slots_) < slots;)
      slots_.push_back(allocate_strip("term"));
    slots_[0].dtype = DType::f32;
    core.reserve_scratch(total_);
  }

  Index strip_rows() const { return total_.rows(); }
  Core& core() const { return core_; }

  /// Finishes `rows` of `block`, which count from its first row. `pieces` hold the partial sums of
  /// those rows, in GM or in UB.
  void finish(const PlacedProduct& placed, const Place& block, Range rows,
              std::span<const Tile> pieces, const Completion& completion) {
    for (Index row = 0; row < rows.size; row += total_.rows()) {
      const Section section = core_.section("strip", "A strip of its rows");
      const Range strip = Range{0, rows.size}.part(row, total_.rows());
      const Tile total = total_.slice({0, strip.size}, {0, block.columns.size});
      for (const Tile& piece : pieces) {
        const Section part = core_.section(
            "piece", &piece == pieces.data() ? "Take the sums" : "Add another core's sums");
        with_in_ub(piece.slice(strip, {0, block.columns.size}), [&](const Tile& sums) {
          (&piece == pieces.data() ? copy : add_to)(core_, sums, total);
        });
      }
      const Place place{block.batch, block.rows.part(rows.begin + row, strip.size), block.columns};
      placed.product->formula ? write(placed, place, total) : write_on_host(placed, place, total);
      completion.count({&core_, Pipe::mte3}, strip.size);
    }
  }

  void drain() {
    const Section section = core_.section("finish", "Leave no flag set");
    incoming_.drain();
    outgoing_.drain();
  }

 private:
  Tile allocate_strip(const char* name) const {
    return core_.allocate(Memory::ub, DType::f32, Format::row, total_.rows(), total_.columns(),
                          name);
  }

  /// Reinterprets `stage` as a row-major tile of `out`'s type and shape.
  static Tile as_rows(const Tile& stage, const Tile& out) {
    return stage.retyped(out.dtype).corner_for(out);
  }

  /// Calls `use` with the tile in UB, and loads it first if it is in GM.
  void with_in_ub(const Tile& tile, const auto& use) {
    if (tile.memory == Memory::ub) return use(tile);
    incoming_.produce([&](const Tile& stage) { copy(core_, tile, as_rows(stage, tile)); });
    incoming_.consume([&](const Tile& stage) { use(as_rows(stage, tile)); });
  }

  /// Casts a tile to the type of `to`, and copies it there.
  void store(const Tile& from, const Tile& to) {
    outgoing_.produce([&](const Tile& stage) { copy(core_, from, as_rows(stage, to)); });
    outgoing_.consume([&](const Tile& stage) { copy(core_, as_rows(stage, to), to); });
  }

  /// Applies the epilogue to a strip, one operation at a time, and writes it out.
  void write(const PlacedProduct& placed, const Place& place, const Tile& total) {
    using Kind = Formula::Kind;
    const Formula& formula = *placed.product->formula;
    if (formula.is_identity()) return store(total, placed.out.at(place));
    const Tile sums = slots_[0].corner_for(total);
    if (total.dtype != DType::f32) copy(core_, total, sums);

    std::vector<Argument> values;
    const auto spread = [&](const Argument& value) {
      if (value.tile.rows() == sums.rows() && value.tile.columns() == sums.columns())
        return value.tile;
      const Tile whole = slots_.back().corner_for(sums);
      execute(core_, broadcasting(), std::array{Argument{whole, {}, false, true}, value}, 0,
              static_cast<int>(formula.steps.size() + values.size()));
      return whole;
    };
    for (const Formula::Step& step : formula.steps) {
      const int slot = nth(placed.slots, std::ssize(values));
      std::vector<Argument> arguments{{nth(slots_, std::max(slot, 0)), {}, false, true}};
      Tile& result = arguments[0].tile;
      if (step.kind == Kind::sums || step.kind == Kind::number) {
        values.push_back(slot < 0 ? Argument{{}, step.number} : Argument{sums});
      } else if (step.kind == Kind::store) {
        values.push_back(nth(values, step.inputs[0]));
        store(spread(values.back()), nth(placed.operands, step.which).at(place));
      } else if (step.kind == Kind::load) {
        const Tile array = nth(placed.operands, step.which).at(place);
        values.push_back({result.corner_for(array)});
        with_in_ub(array, [&](const Tile& own) { copy(core_, own, values.back().tile); });
      } else if (step.kind == Kind::call) {
        GemmShape shape{1, 1};
        for (const int input : step.inputs) {
          if (input < 0) break;
          const Tile& own = nth(values, input).tile;
          shape = {std::max(shape.m, own.rows()), std::max(shape.n, own.columns())};
          arguments.push_back(nth(values, input));
        }
        values.push_back({arguments[0].tile = arguments[0].tile.slice({0, shape.m}, {0, shape.n})});
        execute(core_, *step.operation, arguments, 0,
                static_cast<int>(&step - formula.steps.data()));
      } else {
        const bool down = step.kind == Kind::row_index;
        values.push_back(
            {result = result.slice({0, down ? sums.rows() : 1}, {0, down ? 1 : sums.columns()})});
        arguments.push_back({{}, f32(down ? place.rows.begin : place.columns.begin)});
        execute(core_, numbering(), arguments);
      }
    }
    store(spread(values.back()), placed.out.at(place));
  }

  /// Does the same for an epilogue that is CPU code. Its arrays are timed as passing through UB,
  /// but its arithmetic accesses them in GM.
  void write_on_host(const PlacedProduct& placed, const Place& place, const Tile& total) {
    const Product& product = *placed.product;
    for (std::size_t i = 0; i < placed.operands.size(); ++i) {
      if (product.operands[i].written) continue;
      with_in_ub(placed.operands[i].at(place), [&](const Tile& operand) {
        core_.issue({"take operand", Pipe::vector, 0, {&operand}, {}}, [] {});
      });
    }
    const Tile out = placed.out.at(place);
    outgoing_.produce([&](const Tile& stage) {
      const Tile result = as_rows(stage, out);
      core_.issue({"epilogue",
                   Pipe::vector,
                   vector_cycles(core_, {&total}, product.passes + 1),
                   {},
                   {&total, &result}},
                  [&product, place, total, result] { apply(product, place, total, result); });
    });
    outgoing_.consume([&](const Tile& stage) {
      copy(core_, as_rows(stage, out), out);
      for (std::size_t i = 0; i < placed.operands.size(); ++i) {
        if (!product.operands[i].written) continue;
        const Tile stored = placed.operands[i].at(place);
        core_.issue({"UB→GM",
                     Pipe::mte3,
                     real(stored.bytes()) / core_.chip().ub_to_gm,
                     {&stage},
                     {&stored}},
                    [] {});
      }
    });
  }

  /// Does the epilogue's arithmetic. An epilogue writes at the output's coordinates, so it is given
  /// an output whose rows all alias one line on the host. Each row is copied from there to UB.
  static void apply(const Product& product, const Place& place, const Tile& sums,
                    const Tile& result) {
    const Index size = element_bytes(result.dtype);
    const auto line = std::unique_ptr<std::byte[]>(
        new std::byte[static_cast<std::size_t>(place.columns.end() * size)]);
    const AnyOutput output(line.get(), result.dtype,
                           ArrayLayout(std::array{Index{1}, place.columns.end()}));
    for (Index row = 0; row < place.rows.size; ++row) {
      auto* const first = reinterpret_cast<f32*>(sums.storage + sums.address_of(row, 0));
      product.apply(row_major(first, 1, sums.columns()),
                    {place.batch, place.rows.part(row, 1), place.columns}, output);
      std::copy_n(line.get() + place.columns.begin * size, place.columns.size * size,
                  result.storage + result.address_of(row, 0));
    }
  }

  Core& core_;
  Tile total_;
  Staged<> incoming_;
  Staged<> outgoing_;
  std::vector<Tile> slots_;  // The first is `total_` as f32. The last is for broadcasts.
};

}  // namespace tilewright::aicore::detail
