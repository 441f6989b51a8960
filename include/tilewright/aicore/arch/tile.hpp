#pragma once

#include <vector>

#include "tilewright/aicore/arch/chip.hpp"

namespace tilewright::aicore {

namespace detail {

struct TileFields {
  Memory memory = Memory::global;
  int owner = 0;     ///< This is the number of its core, or of its array in GM.
  Index matrix = 0;  ///< This is its matrix's number in that array's batch.

  /// `storage` is the host's memory for the scratchpad or array, and `address` is the matrix's byte
  /// offset in it. A program that is only timed never dereferences the pointer.
  std::byte* storage = nullptr;
  Index address = 0;

  DType dtype = DType::f32;
  Format format = Format::row;
  FractalLayout layout;  ///< This describes the whole matrix, of which the box is a part.
  Range box_rows;
  Range box_columns;

  Index limit = 0;        ///< In a scratchpad, its allocation ends at this address.
  int lease = -1;         ///< This is its number among the Listing's leases, if it is one.
  bool reshaped = false;  ///< Its layout differs from the one it was allocated with.
  bool outside = false;   ///< It reaches outside the tile that it was sliced from.

  const char* name = nullptr;  ///< Emitted code calls its buffer this.
};

}  // namespace detail

/// A rectangular part of a matrix in one of the chip's memories. It owns nothing. Only the fields
/// `memory`, `dtype` and `format` are public API.
struct Tile : detail::TileFields {
  Index rows() const { return box_rows.size; }
  Index columns() const { return box_columns.size; }
  Index bytes() const { return rows() * columns() * element_bytes(dtype); }
  bool empty() const { return rows() <= 0 || columns() <= 0; }

  /// A slice that reaches outside this tile is reported as an error when an operation uses it.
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

  /// Returns the top left corner of this tile that has `other`'s shape.
  Tile corner_for(const Tile& other) const {
    return slice({0, other.rows()}, {0, other.columns()});
  }

  /// Reinterprets this tile's first bytes as a tile of `other`'s type, format and shape.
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

  /// Reinterprets a row-major tile as one of a type that is no wider, with as many rows and
  /// columns.
  Tile retyped(DType type) const {
    Tile same = *this;
    same.dtype = type;
    same.layout =
        layout_of(format, type, rows(), round_up(columns(), line_bytes / element_bytes(type)));
    same.reshaped = true;
    return same;
  }

  /// Describes the same rows of a row-major tile as the first of an allocation of `most` rows.
  Tile with_room_for(Index most) const {
    Tile same = *this;
    const Index pitch = layout.mode<1>().extent;
    same.address += box_rows.begin * pitch * element_bytes(dtype);
    same.layout = layout_of(format, dtype, most, pitch);
    same.box_rows.begin = 0;
    same.reshaped = true;
    return same;
  }

  /// Views a tile of L1 as its transpose: the bytes of zN are those of the transpose's nZ.
  Tile transposed() const {
    Tile turned = *this;
    turned.format = format == Format::zN ? Format::nZ : Format::zN;
    turned.layout = Layout(layout.mode<1>(), layout.mode<0>());
    std::swap(turned.box_rows, turned.box_columns);
    turned.reshaped = true;
    return turned;
  }

  bool is_same_box(const Tile& other) const {
    return memory == other.memory && owner == other.owner && address == other.address &&
           box_rows == other.box_rows && box_columns == other.box_columns;
  }

  /// Returns an element's byte offset in the scratchpad or array.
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

/// Returns a tile's elements in row-major order, for use in an operation's effect. Value is f32, or
/// i32 for a tile of integers.
template <class Value>
std::vector<Value> read_tile(const Tile& tile) {
  std::vector<Value> values(static_cast<std::size_t>(tile.rows() * tile.columns()));
  with_stored(tile.dtype, [&]<class T>(T) {
    detail::for_each_element(tile, [&](Index row, Index column, const std::byte* element) {
      using Exact = std::conditional_t<Integer<T>, i32, f32>;
      detail::nth(values, row * tile.columns() + column) =
          static_cast<Value>(static_cast<Exact>(tilewright::detail::read_unaligned<T>(element)));
    });
  });
  return values;
}

/// Writes row-major values to a tile. They are rounded to its type, and integers saturate.
template <class Value>
void write_tile(const std::vector<Value>& values, const Tile& tile) {
  with_stored(tile.dtype, [&]<class T>(T) {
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

/// Copies a tile and converts its format and type, for use in an operation's effect.
inline void copy_tile(const Tile& from, const Tile& to) {
  if (!is_byte(from.dtype) && from.dtype != DType::i32) return write_tile(read_tile<f32>(from), to);
  write_tile(read_tile<i32>(from), to);
}

/// A batch of matrices in GM.
struct GlobalArray {
  // These fields are internal. `first` is matrix 0, and only the batch axes of `batch` are used.
  Tile first;
  ArrayLayout batch;

  /// Returns the tile at `place`. An axis of extent 1 broadcasts, so the tile then has only that
  /// one row or column.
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

  /// A number outside the batch is reported as an error when an operation uses the tile.
  Tile matrix(Index number = 0) const {
    if (number < 0 || number >= batch.batch_count()) return first.slice({-1, 1}, {-1, 1});
    return at({batch.batch_index(number), first.box_rows, first.box_columns});
  }
};

}  // namespace tilewright::aicore
