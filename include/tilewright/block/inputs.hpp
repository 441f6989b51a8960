#pragma once

#include <optional>
#include <span>

#include "tilewright/block/piece.hpp"
#include "tilewright/epilogue/epilogue.hpp"
#include "tilewright/tile/panels.hpp"

namespace tilewright::block::detail {

/// A K×N operand that is packed already. Like an Array, it is a source of B's tiles.
template <Element T>
struct PackedSource {
  using Value = const T;

  tile::Panels<const T, tile::packed_group<T>> panels;

  /// `place` must begin on a panel boundary, and on a group boundary along K.
  auto at(const Place& place) const { return panels.slice(place.rows, place.columns); }

  /// Returns the panels that hold `columns`.
  std::span<const std::byte> memory(Range columns) const {
    const Index panels_wide = ceil_div(columns.size, tile::panel_width);
    const auto size = static_cast<std::size_t>(panels_wide * panels.column_mode().outer.stride);
    return std::as_bytes(std::span(panels.slice_columns(columns).data(), size));
  }
};

/// Returns the memory of some columns of a packed B. Any other B may be written, and gives nothing.
std::span<const std::byte> memory_of(const auto& source, Range columns) {
  if constexpr (requires { source.memory(columns); }) return source.memory(columns);
  return {};
}

/// The B operand of each product.
template <class Source>
struct Products {
  using Value = typename Source::Value;

  std::array<Source, max_products> sources;
  int count = 1;

  const Source& operator[](int product) const { return sources[static_cast<std::size_t>(product)]; }
};

/// A block of the output, and the range of K to sum over.
struct Region {
  Place place;
  Range depth;

  Region slice(const Piece& piece) const {
    return {{place.batch, place.rows.part(piece.rows.begin, piece.rows.size),
             place.columns.part(piece.columns.begin, piece.columns.size)},
            depth};
  }

  Place a_place() const { return {place.batch, place.rows, depth}; }
  Place b_place() const { return {place.batch, depth, place.columns}; }
};

/// One block's sums for each product. With one product, both entries view the same sums. Integer
/// operands store i32 bits in them.
using Sums = std::array<RowMajor<f32>, max_products>;

/// One pass of a main loop.
struct Task {
  Region region;

  /// Where the sums are, if they outlast the task and are not in the output.
  std::optional<Sums> sums{};

  bool continues = false;  ///< Whether an earlier task has begun the sums.
  bool finishes = true;    ///< Whether they go on to the epilogue.
  Index first_step = 0;    ///< The K loop starts at this step and wraps around.
};

}  // namespace tilewright::block::detail
