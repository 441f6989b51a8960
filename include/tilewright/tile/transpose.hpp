#pragma once

#include "tilewright/tile/multiply.hpp"

namespace tilewright::tile {

/// Sets `out` to the transpose of `in`, times a factor. It touches nothing outside the two.
template <class Target, class In, class Out>
void transpose(const RowMajor<In>& in, const RowMajor<Out>& out, f32 factor = 1) {
  using V = typename Target::Vector;
  const Index ahead = V::lanes * in.row_stride() * bytes_of<In>;
  Target::enter([=]() TILEWRIGHT_INLINE {
    for_each_in_row<V>(0, {0, out.columns()}, [&](const auto down) TILEWRIGHT_INLINE {
      for_each_in_row<V>(down.column, {0, in.columns()}, [&](auto across) TILEWRIGHT_INLINE {
        std::array<V, V::lanes> square;
        TILEWRIGHT_UNROLL
        for (std::size_t i = 0; i < V::lanes; ++i, ++across.row) {
          if (Index(i) < down.count)
            detail::prefetch_beyond<detail::CacheLevel::l2>(in.address(across.row, across.column),
                                                            ahead);
          square[i] = Index(i) < down.count ? across.read(in) : V::splat(0);
        }
        V::transpose(square);
        auto written = down;
        written.row = across.column;
        TILEWRIGHT_UNROLL
        for (std::size_t i = 0; i < V::lanes; ++i, ++written.row) {
          if (Index(i) < across.count) written.write(square[i] * factor, out);
        }
      });
    });
  });
}

}  // namespace tilewright::tile
