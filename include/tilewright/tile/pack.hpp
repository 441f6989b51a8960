#pragma once

#include "tilewright/tile/lanes.hpp"
#include "tilewright/tile/panels.hpp"

// Copies into panels. Each writes whole vectors and groups, filled out with zeros, so the
// destination must be padded; and each reads nothing outside its source. No value is rounded as
// long as the destination's type is f32 or the source's own.

namespace tilewright::tile {
namespace detail {

/// For a source with contiguous rows, or with no contiguous axis.
template <arch::Vector V, class Source, class T, Index Group>
TILEWRIGHT_INLINE inline void pack_by_rows(const Source& source, const Panels<T, Group>& out) {
  for (Index row = 0; row < source.rows(); row += Group) {
    const auto out_row = out.slice_rows({row, Group});
    for_each_in_row<V>(row, source.columns(), [&](auto lanes) TILEWRIGHT_INLINE {
      std::array<V, Group> group;
      TILEWRIGHT_UNROLL
      for (std::size_t i = 0; i < Group; ++i, ++lanes.row) {
        group[i] = i == 0 || lanes.row < source.rows() ? lanes.read(source) : V::splat(0);
      }
      Codec<T, Group>::encode(group.data(), out_row.address(0, lanes.column));
    });
  }
}

/// For a source with contiguous columns, which are the rows of `columns`.
template <arch::Vector V, class Source, class T, Index Group>
TILEWRIGHT_INLINE inline void pack_by_columns(const RowMajor<Source>& columns,
                                              const Panels<T, Group>& out) {
  for (Index first = 0; first < columns.rows(); first += V::lanes) {
    const auto band = columns.slice_rows(Range{0, columns.rows()}.part(first, V::lanes));
    for_each_in_row<V>(0, band.columns(), [&](auto lanes) TILEWRIGHT_INLINE {
      std::array<V, V::lanes> square;
      TILEWRIGHT_UNROLL
      for (std::size_t i = 0; i < V::lanes; ++i, ++lanes.row) {
        square[i] = lanes.row < band.rows() ? lanes.read(band) : V::splat(0);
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
template <class Target, class Source, class T, Index Group>
void pack(const Matrix<const Source>& source, const Panels<T, Group>& out) {
  using V = typename Target::Vector;
  if (has_contiguous_rows(source)) {
    Target::enter([=]() TILEWRIGHT_INLINE { detail::pack_by_rows<V>(as_row_major(source), out); });
  } else if (has_contiguous_rows(source.transposed())) {
    Target::enter([=]() TILEWRIGHT_INLINE {
      detail::pack_by_columns<V>(as_row_major(source.transposed()), out);
    });
  } else {
    Target::enter([=]() TILEWRIGHT_INLINE { detail::pack_by_rows<V>(source, out); });
  }
}

/// Decodes packed panels into panels of another type.
template <class Target, class Source, Index SourceGroup, class T, Index Group>
void pack(const Panels<const Source, SourceGroup>& source, const Panels<T, Group>& out) {
  using V = typename Target::Vector;
  static_assert(SourceGroup % Group == 0);
  Target::enter([=]() TILEWRIGHT_INLINE {
    for (Index column = 0; column < source.columns(); column += V::lanes) {
      for (Index row = 0; row < source.rows(); row += SourceGroup) {
        std::array<V, SourceGroup> rows;
        TILEWRIGHT_UNROLL
        for (Index i = 0; i < SourceGroup; ++i) {
          rows.data()[i] =
              Codec<Source, SourceGroup>::template decode<V>(source.address(row, column), i);
        }
        TILEWRIGHT_UNROLL
        for (Index i = 0; i < SourceGroup; i += Group) {
          if (row + i < source.rows())
            Codec<T, Group>::encode(rows.data() + i, out.address(row + i, column));
        }
      }
    }
  });
}

}  // namespace tilewright::tile
