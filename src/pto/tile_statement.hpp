#pragma once

#include "pointers.hpp"

namespace tilewright::aicore::pto {

/// Writes a Statement of operations on tiles.
class TileStatement : public Statement {
 public:
  explicit TileStatement(Vocabulary& vocabulary) : vocabulary_(vocabulary) {}

  /// A tile in PTO has a type with its largest size, and a valid part that is known at run time.
  struct Buffer {
    std::string name;
    Memory memory;
    std::string_view type;
    Format format;
    GemmShape largest;
    Index address;
    GemmShape valid;
  };

  /// Describes a tile's box, as if its allocation began there.
  static Buffer buffer_of(const Tile& tile) {
    return {tile.name != nullptr ? identifier(tile.name) : "tile",
            tile.memory,
            type_name(tile.dtype),
            tile.format,
            {tile.layout.mode<0>().extent, tile.layout.mode<1>().extent},
            tile.address_of(0, 0),
            {tile.rows(), tile.columns()}};
  }

  Operand define(const Buffer& own) {
    if (own.address % line_bytes != 0)
      refuse("a part of ", own.name, " begins within a line of 32 bytes, where PTO cannot use it");
    // The cube packs the valid fractals of its tiles.
    const bool is_packed = own.memory >= Memory::l0a && own.memory <= Memory::l0c;
    constexpr std::array memories{"mat", "left", "right", "acc", "bias", "scaling", "vec"};
    constexpr std::array formats{"",
                                 ", blayout=col_major",
                                 ", blayout=col_major, slayout=row_major",
                                 ", slayout=col_major",
                                 ", slayout=row_major",
                                 ", blayout=col_major, slayout=col_major"};
    Operand tile{
        joined("%", own.name, "#", ++count_),
        vocabulary_.alias(
            own.name, joined("!pto.tile_buf<", memories[static_cast<std::size_t>(own.memory)], ", ",
                             own.largest.m, "x", own.largest.n, "x", own.type, ", valid=?x?",
                             formats[static_cast<std::size_t>(own.format)],
                             own.memory == Memory::l0c ? ", fractal=1024" : "",
                             is_packed ? ", compact=1>" : ">"))};
    const auto [rows, columns] = size_holes(own.name);
    line(tile.name, " = pto.alloc_tile addr = $!", own.name, "_address valid_row = ", rows,
         " valid_col = ", columns, " : ", tile.type);
    values.insert(values.end(), {own.address, own.valid.m, own.valid.n});
    return tile;
  }

  Operand define(const Tile& tile) { return define(buffer_of(tile)); }

  /// Its operation must be the next line with a hole.
  Operand index(const char* name, Index value) {
    values.push_back(value);
    return {joined("$", name), "index"};
  }

  /// A number that depends on the shape is not written as a literal.
  Operand varying_number(f32 value) {
    if (!std::isfinite(value)) return number(value);
    values.push_back(std::bit_cast<i32>(value));
    return from_bits("number", "$number");
  }

  Operand number(f32 value) {
    for (std::size_t word = sides.size(); const auto& [name, special] : numbers_in_data) {
      if (value == special || (std::isnan(value) && std::isnan(special))) {
        const std::string bits = joined("%word#", ++count_);
        line(bits, " = pto.load %tiling[%c", word, "] : !pto.ptr<index>, index -> index");
        return from_bits(name, bits);
      }
      ++word;
    }
    std::array<char, 32> digits{};
    std::snprintf(digits.data(), digits.size(), "%.8e", static_cast<double>(value));
    Operand own{joined("%number#", ++count_), "f32"};
    line(own.name, " = arith.constant ", digits.data(), " : f32");
    return own;
  }

  /// Some operations have their attributes `inside` the inputs, and others `after` the output.
  struct Attributes {
    std::string inside{};
    std::vector<std::string> after{};
  };

  void operation(std::string_view name, std::span<const Operand> inputs, const Operand& output,
                 const Attributes& attributes) {
    const auto listed = [](const auto& items, const auto& text_of) {
      std::string list;
      for (const auto& item : items)
        list += (list.empty() ? "" : ", ") + std::invoke(text_of, item);
      return list;
    };
    const auto braced = [](const std::string& list) {
      return list.empty() ? list : " {" + list + "}";
    };
    line("pto.", name, " ins(", listed(inputs, &Operand::name), braced(attributes.inside), " : ",
         listed(inputs, &Operand::type), ") outs(", output.name, " : ", output.type, ")",
         braced(listed(attributes.after, std::identity())));
  }

  void operation(std::string_view name, const Operand& input, const Operand& output) {
    operation(name, {&input, 1}, output, {});
  }

 private:
  Operand from_bits(std::string_view name, const std::string& word) {
    const std::string bits = joined("%bits#", ++count_);
    Operand own{joined("%", name, "#", ++count_), "f32"};
    line(bits, " = arith.index_cast ", word, " : index to i32");
    line(own.name, " = arith.bitcast ", bits, " : i32 to f32");
    return own;
  }

  Vocabulary& vocabulary_;
  int count_ = 0;
};

}  // namespace tilewright::aicore::pto
