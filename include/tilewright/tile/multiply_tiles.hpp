#pragma once

#include "tilewright/tile/multiply.hpp"

namespace tilewright::tile {

/// sums = a × b, or sums += a × b, for operands that are in cache. Nothing is packed, so b's rows
/// should not lie a power of two apart. The bits of a sum depend only on its row and column. It
/// prefetches and clears `ahead`.
template <class Target>
void multiply_tiles(const RowMajor<const f32>& a, const RowMajor<const f32>& b,
                    const RowMajor<f32>& sums, bool adds, Lookahead& ahead) {
  // A register tile's columns of b stay in L1, and a band of a's rows in L2.
  constexpr Index step = 128;
  constexpr Index band = 240;
  for (Index row = 0; row < a.rows(); row += band) {
    const Range rows = Range{0, a.rows()}.part(row, band);
    for (Index done = 0; done < b.rows(); done += step) {
      const Range depth = Range{0, b.rows()}.part(done, step);
      multiply<arch::FloatAtom<Target>>(
          a.slice(rows, depth), as_panels(b.slice_rows(depth)), sums.slice_rows(rows),
          adds || done > 0 ? Update::accumulate : Update::overwrite, ahead);
      ahead.clear();
    }
  }
}

}  // namespace tilewright::tile
