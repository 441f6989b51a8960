#pragma once

#include <vector>

#include "tilewright/aicore/arch/chip.hpp"

namespace tilewright::aicore {

namespace detail {

struct TileFields {
  Memory memory = Memory::global;
  int owner = 0;     ///< The number of its core, or of its array in GM.
  Index matrix = 0;  ///< In that array's batch.

  /// Where the host keeps that scratchpad or array, and the matrix's place in it, in bytes. A
  /// program that is only timed never follows the pointer.
  std::byte* storage = nullptr;
  Index address = 0;

  DType dtype = DType::f32;
  Format format = Format::row;
  FractalLayout layout;  ///< Of the whole matrix.
  Range box_rows;
  Range box_columns;

  Index limit = 0;        ///< In a scratchpad, the end of its allocation.
  bool reshaped = false;  ///< Whether its elements lie otherwise than they were allocated.
  bool outside = false;   ///< Whether it reaches out of what it was cut from.
};

}  // namespace detail

/// A box of a matrix that lies in one of the chip's memories. It owns nothing. Of its fields, only
/// `memory`, `dtype` and `format` are yours to read.
struct Tile : detail::TileFields {
  Index rows() const { return box_rows.size; }
  Index columns() const { return box_columns.size; }
  Index bytes() const { return rows() * columns() * element_bytes(dtype); }
  bool empty() const { return rows() <= 0 || columns() <= 0; }

  /// One that reaches outside this tile is reported when it is used.
  Tile slice(Range rows, Range columns) const {
    const auto within = [](Range range, Index extent) {
      return range.size == 0 || (range.begin >= 0 && range.size > 0 && range.end() <= extent);
    };
    Tile part = *this;
    part.outside |= !within(rows, box_rows.size) || !within(columns, box_columns.size);
    part.box_rows = {box_rows.begin + rows.begin, rows.size};
    part.box_columns = {box_columns.begin + columns.begin, columns.size};
    return part;
  }

  /// As much of its top left corner as `other` would fill.
  Tile corner_for(const Tile& other) const {
    return slice({0, other.rows()}, {0, other.columns()});
  }

  /// Its first bytes, as a tile of `other`'s type, format and shape.
  Tile holding(const Tile& other) const {
    Tile same = *this;
    same.address = address_of(0, 0);
    same.dtype = other.dtype;
    same.format = other.format;
    same.layout = layout_of(other.format, other.dtype, other.rows(), other.columns());
    same.box_rows = {0, other.rows()};
    same.box_columns = {0, other.columns()};
    same.reshaped = true;
    return same;
  }

  bool is_same_box(const Tile& other) const {
    return memory == other.memory && owner == other.owner && address == other.address &&
           box_rows == other.box_rows && box_columns == other.box_columns;
  }

  /// Of one element, in bytes.
  Index address_of(Index row, Index column) const {
    return address +
           layout(box_rows.begin + row, box_columns.begin + column) * element_bytes(dtype);
  }
};

namespace detail {

/// Calls `function(row, column, address)` with the host's address of each element.
template <class Function>
void for_each_element(const Tile& tile, const Function& function) {
  std::vector<Index> offsets(static_cast<std::size_t>(tile.columns()));
  for (Index column = 0; column < tile.columns(); ++column)
    nth(offsets, column) = tile.address_of(0, column) - tile.address_of(0, 0);
  for (Index row = 0; row < tile.rows(); ++row) {
    const Index first = tile.address_of(row, 0);
    for (Index column = 0; column < tile.columns(); ++column)
      function(row, column, tile.storage + (first + nth(offsets, column)));
  }
}

}  // namespace detail

/// The elements, by rows. Value is f32, or i32 for a tile of integers. For an operation's effect.
template <class Value>
std::vector<Value> read_tile(const Tile& tile) {
  std::vector<Value> values(static_cast<std::size_t>(tile.rows() * tile.columns()));
  with_number(tile.dtype, [&]<class T>(T) {
    detail::for_each_element(tile, [&](Index row, Index column, const std::byte* element) {
      using Exact = std::conditional_t<Integer<T>, i32, f32>;
      detail::nth(values, row * tile.columns() + column) =
          static_cast<Value>(static_cast<Exact>(tilewright::detail::read_unaligned<T>(element)));
    });
  });
  return values;
}

/// The reverse. Values are rounded to the tile's type, and integers saturate.
template <class Value>
void write_tile(const std::vector<Value>& values, const Tile& tile) {
  with_number(tile.dtype, [&]<class T>(T) {
    detail::for_each_element(tile, [&](Index row, Index column, std::byte* element) {
      const Value value = detail::nth(values, row * tile.columns() + column);
      if constexpr (std::same_as<T, Value>) {
        tilewright::detail::write_unaligned(element, value);
      } else {
        write_element(reinterpret_cast<T*>(element), static_cast<f32>(value));
      }
    });
  });
}

/// Converts the format, and the type too. For an operation's effect.
inline void copy_tile(const Tile& from, const Tile& to) {
  if (is_element(from.dtype)) return write_tile(read_tile<f32>(from), to);
  write_tile(read_tile<i32>(from), to);
}

/// A batch of matrices in GM.
struct GlobalArray {
  // These two are the model's own. Of the layout, only the batch axes count.
  Tile first;
  ArrayLayout batch;

  /// An axis of extent 1 broadcasts: the tile has only its one row or column.
  Tile at(const Place& place) const {
    Tile tile = first.slice(first.rows() == 1 ? Range{0, 1} : place.rows,
                            first.columns() == 1 ? Range{0, 1} : place.columns);
    if (place.rows.size == 0) tile.box_rows.size = 0;
    if (place.columns.size == 0) tile.box_columns.size = 0;
    for (int axis = 2; axis < max_rank; ++axis) {
      const Index index = detail::nth(place.batch, axis - 2);
      tile.outside |= batch.extent(axis) != 1 && (index < 0 || index >= batch.extent(axis));
    }
    if (tile.outside) return tile;
    tile.matrix = batch.batch_number(place.batch);
    tile.address += batch.batch_offset(place.batch) * element_bytes(first.dtype);
    return tile;
  }

  Tile matrix(Index number = 0) const {
    if (number < 0 || number >= batch.batch_count()) return first.slice({-1, 1}, {-1, 1});
    return at({batch.batch_index(number), first.box_rows, first.box_columns});
  }
};

}  // namespace tilewright::aicore
