#pragma once

#include "tilewright/core/function_ref.hpp"
#include "tilewright/epilogue/epilogue.hpp"
#include "tilewright/tile/row_span.hpp"

namespace tilewright::epilogue::detail {

/// Applies an epilogue with the launch's instruction set.
using Apply = FunctionRef<void(const Tile&, const AnyOutput&)>;

/// Applies the epilogue to sums that belong at `to`, as one tile for each matrix that it spans.
inline void write_rows(const std::array<RowMajor<const f32>, max_products>& sums,
                       const tile::detail::OutputSpan& to, Apply epilogue) {
  if (to.columns.size == 0) return;
  to.for_each_place([&](const Place& place, Index done) {
    const Range own{done, place.rows.size};
    epilogue({{sums[0].slice_rows(own), sums[1].slice_rows(own)}, place}, to.array);
  });
}

/// Applies the epilogue to sums that are whole rows of `out`, starting at row `first`.
inline void write_rows(const RowMajor<const f32>& sums, Index first, const AnyOutput& out,
                       Apply epilogue) {
  write_rows({sums, sums}, {out, {first, sums.rows()}, {0, out.columns()}}, epilogue);
}

}  // namespace tilewright::epilogue::detail
