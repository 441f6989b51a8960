#pragma once

#include "tilewright/tile/lanes.hpp"

namespace tilewright {

/// Whether a triangular matrix's diagonal is read, or is taken to be ones.
enum class Diagonal : std::uint8_t { stored, unit };

namespace tile {
namespace detail {

/// Does forward substitution on Vectors vectors of columns. Each row's sums stay in registers.
template <Index Vectors, class L>
TILEWRIGHT_INLINE inline void substitute(L lanes, const RowMajor<const f32> lower,
                                         const RowMajor<f32> b, Diagonal diagonal) {
  using V = typename L::Vector;
  const auto at = [&](Index row, Index vector) {
    return L{row, lanes.column + vector * V::lanes, lanes.count};
  };
  for (Index row = 0; row < b.rows(); ++row) {
    V known[Vectors];
    TILEWRIGHT_UNROLL
    for (Index v = 0; v < Vectors; ++v) known[v] = V::splat(0);
    for (Index earlier = 0; earlier < row; ++earlier) {
      const V factor = V::splat(lower(row, earlier));
      TILEWRIGHT_UNROLL
      for (Index v = 0; v < Vectors; ++v)
        known[v] = multiply_add(factor, at(earlier, v).read(b), known[v]);
    }
    TILEWRIGHT_UNROLL
    for (Index v = 0; v < Vectors; ++v) {
      const V rest = at(row, v).read(b) - known[v];
      at(row, v).write(diagonal == Diagonal::unit ? rest : rest / lower(row, row), b);
    }
  }
}

}  // namespace detail

/// Replaces `b` by the x for which lower × x = b. Nothing above the diagonal of `lower` is read.
template <class Target>
void solve_lower(const RowMajor<const f32>& lower, const RowMajor<f32>& b, Diagonal diagonal) {
  using V = typename Target::Vector;
  constexpr Index vectors = 8;  // Enough independent sums to hide the multiply-add's latency.
  Target::enter([=]() TILEWRIGHT_INLINE {
    Index column = 0;
    for (; column + vectors * V::lanes <= b.columns(); column += vectors * V::lanes)
      detail::substitute<vectors>(Lanes<V, Int<V::lanes>>{0, column, {}}, lower, b, diagonal);
    for_each_in_row<V>(0, {column, b.columns() - column}, [&](const auto& lanes) TILEWRIGHT_INLINE {
      detail::substitute<1>(lanes, lower, b, diagonal);
    });
  });
}

}  // namespace tile
}  // namespace tilewright
