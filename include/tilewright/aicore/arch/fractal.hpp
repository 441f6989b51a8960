#pragma once

#include "tilewright/core/array.hpp"

namespace tilewright::aicore {
namespace detail {
using tilewright::detail::nth;
using tilewright::detail::real;
}  // namespace detail

using tilewright::name_of;

/// The order of a matrix's elements in memory. A fractal is a tile of 16 lines of 32 bytes. The
/// small letter gives the order inside a fractal, and the capital gives the order between fractals:
/// z is by rows, and n is by columns.
enum class Format : std::uint8_t { row, col, zN, nZ, zZ, nN };

constexpr std::string_view name_of(Format format) {
  return std::array{"row", "col", "zN", "nZ", "zZ", "nN"}[static_cast<std::size_t>(format)];
}

constexpr bool is_fractal(Format format) { return format >= Format::zN; }

/// Returns whether neighbours in a row are adjacent in memory.
constexpr bool runs_along_rows(Format format) {
  return format == Format::row || format == Format::zN || format == Format::zZ;
}

inline constexpr Index fractal_lines = 16;
inline constexpr Index line_bytes = 32;

/// On each axis, the inner mode moves within a fractal and the outer mode moves between fractals. A
/// plain matrix is treated as having fractals of one element.
using FractalLayout = Layout<Nested<Mode<>, Mode<>>, Nested<Mode<>, Mode<>>>;

namespace detail {

constexpr FractalLayout plain_layout(Mode<> rows, Mode<> columns) {
  return Layout(nest(mode(1, 0), rows), nest(mode(1, 0), columns));
}

}  // namespace detail

/// Returns the layout of a matrix, with its extents rounded up to whole fractals.
constexpr FractalLayout layout_of(Format format, DType dtype, Index rows, Index columns) {
  if (format == Format::row) return detail::plain_layout({rows, columns}, {columns, 1});
  if (format == Format::col) return detail::plain_layout({rows, 1}, {columns, rows});

  const Index line = line_bytes / element_bytes(dtype);
  const Mode<> along{line, 1};
  const Mode<> across{fractal_lines, line};
  const Mode<> down = runs_along_rows(format) ? across : along;
  const Mode<> right = runs_along_rows(format) ? along : across;

  const Index size = fractal_lines * line;
  const Index high = ceil_div(rows, down.extent);
  const Index wide = ceil_div(columns, right.extent);
  const bool by_rows = format == Format::nZ || format == Format::zZ;
  return Layout(nest(down, mode(high, by_rows ? wide * size : size)),
                nest(right, mode(wide, by_rows ? size : high * size)));
}

/// The result includes the padding of partial fractals.
constexpr Index bytes_of_tile(Format format, DType dtype, Index rows, Index columns) {
  const FractalLayout layout = layout_of(format, dtype, rows, columns);
  return layout.mode<0>().extent * layout.mode<1>().extent * element_bytes(dtype);
}

}  // namespace tilewright::aicore
