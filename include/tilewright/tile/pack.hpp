#pragma once

#include "tilewright/tile/lanes.hpp"
#include "tilewright/tile/panels.hpp"
#include "tilewright/tile/vector_math.hpp"

// Copies into panels. Each copy writes whole vectors and groups, filled out with zeros, so the
// destination must be padded. None reads outside its source. Values are not rounded if the
// destination's type is f32 or the same as the source's.

namespace tilewright::tile {
namespace detail {

// These functions take views by value: no store can alias a copy, so it stays in registers.

/// Reads a vector, and rounds it to T if Group > 1, because such a Codec does not round.
template <class T, Index Group, class L, class Source>
TILEWRIGHT_INLINE inline auto read_for(const L& lanes, const Source& source) {
  if constexpr (Group > 1 && !std::same_as<typename Source::Value, const T>) {
    return round_to<T>(lanes.read(source));
  } else {
    return lanes.read(source);
  }
}

/// Packs one group of rows, one vector wide.
template <class Target, class L, class Source, class T, Index Group, class Stride>
TILEWRIGHT_INLINE inline void pack_group(L lanes, const Source& source,
                                         const Panels<T, Group, Stride>& out) {
  using V = typename L::Vector;
  T* const target = out.address(lanes.row, lanes.column);
  std::array<V, Group> group;
  constexpr bool target_rounds = !std::same_as<typename Source::Value, const T> && requires {
    Target::store_rounded(group, target);
  };
  TILEWRIGHT_UNROLL
  for (std::size_t i = 0; i < Group; ++i, ++lanes.row) {
    if (i > 0 && lanes.row >= source.rows()) {
      group[i] = V::splat(0);
    } else {
      group[i] = target_rounds ? lanes.read(source) : read_for<T, Group>(lanes, source);
    }
  }
  if constexpr (target_rounds) {
    Target::store_rounded(group, target);
  } else {
    Codec<T, Group>::encode(group.data(), target);
  }
}

/// Packs a source with contiguous rows, or with no contiguous axis. It works in bands of a few
/// rows, so that it both reads and writes runs of whole cache lines.
template <class Target, class Source, class T, Index Group, class Stride>
TILEWRIGHT_INLINE inline void pack_by_rows(const Source source,
                                           const Panels<T, Group, Stride> out) {
  using V = typename Target::Vector;
  constexpr Index band_rows = 4;
  const Range whole_rows{0, round_down(source.rows(), band_rows)};
  const Range whole_columns{0, round_down(source.columns(), panel_width)};
  for (Index row = 0; row < whole_rows.size; row += band_rows) {
    for (Index column = 0; column < whole_columns.size; column += panel_width) {
      const auto from = source.slice({row, band_rows}, {column, panel_width});
      const auto to = out.slice({row, band_rows}, {column, panel_width});
      TILEWRIGHT_UNROLL
      for (Index i = 0; i < band_rows; i += Group) {
        TILEWRIGHT_UNROLL
        for (Index lane = 0; lane < panel_width; lane += V::lanes) {
          pack_group<Target>(Lanes<V, Int<V::lanes>>{i, lane, {}}, from, to);
        }
      }
    }
  }
  const Index first_ragged_row = whole_columns.size < source.columns() ? 0 : whole_rows.size;
  for (Index row = first_ragged_row; row < source.rows(); row += Group) {
    const Index first = row < whole_rows.size ? whole_columns.size : 0;
    for_each_in_row<V>(row, {first, source.columns() - first},
                       [&](const auto& lanes)
                           TILEWRIGHT_INLINE { pack_group<Target>(lanes, source, out); });
  }
}

/// Packs a source with contiguous columns. `columns` is that source, transposed.
template <arch::Vector V, class Source, class T, Index Group, class Stride>
TILEWRIGHT_INLINE inline void pack_by_columns(const RowMajor<Source> columns,
                                              const Panels<T, Group, Stride> out) {
  for (Index first = 0; first < columns.rows(); first += V::lanes) {
    const auto band = columns.slice_rows(Range{0, columns.rows()}.part(first, V::lanes));
    for_each_in_row<V>(0, {0, band.columns()}, [&](auto lanes) TILEWRIGHT_INLINE {
      std::array<V, V::lanes> square;
      TILEWRIGHT_UNROLL
      for (std::size_t i = 0; i < V::lanes; ++i, ++lanes.row) {
        square[i] = lanes.row < band.rows() ? read_for<T, Group>(lanes, band) : V::splat(0);
      }
      V::transpose(square);
      const auto target = out.slice({lanes.column, V::lanes}, {first, V::lanes});
      TILEWRIGHT_UNROLL
      for (Index row = 0; row < V::lanes; row += Group) {
        if (row < lanes.count) Codec<T, Group>::encode(square.data() + row, target.address(row, 0));
      }
    });
  }
}

}  // namespace detail

/// Packs a matrix with any strides.
template <class Target, class Source, class T, Index Group, class Stride>
void pack(const Matrix<const Source>& source, const Panels<T, Group, Stride>& out) {
  using V = typename Target::Vector;
  if (has_contiguous_rows(source)) {
    Target::enter(
        [=]() TILEWRIGHT_INLINE { detail::pack_by_rows<Target>(as_row_major(source), out); });
  } else if (has_contiguous_rows(source.transposed())) {
    Target::enter([=]() TILEWRIGHT_INLINE {
      detail::pack_by_columns<V>(as_row_major(source.transposed()), out);
    });
  } else {
    Target::enter([=]() TILEWRIGHT_INLINE { detail::pack_by_rows<Target>(source, out); });
  }
}

namespace detail {

/// Converts packed panels of a narrower type to f32, including their padding columns.
template <class Target, class Source, Index Group>
void widen(const Panels<const Source, Group>& source, const Panels<f32, 1>& out) {
  using V = typename Target::Vector;
  constexpr Index side_by_side = 4;  // A single stream gets less memory bandwidth.
  Target::enter([=]() TILEWRIGHT_INLINE {
    for (Index first = 0; first < source.columns(); first += side_by_side * panel_width) {
      const Index end = std::min(first + side_by_side * panel_width, source.columns());
      for (Index row = 0; row < source.rows(); row += Group) {
        for (Index column = first; column < end; column += V::lanes) {
          const Source* const group = source.address(row, column);
          TILEWRIGHT_UNROLL
          for (Index i = 0; i < Group; ++i) {
            if (row + i < source.rows())
              Codec<Source, Group>::template decode<V>(group, i).store(
                  out.address(row + i, column));
          }
        }
      }
    }
  });
}

}  // namespace detail
}  // namespace tilewright::tile
