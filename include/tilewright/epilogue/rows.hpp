#pragma once

#include "tilewright/core/function_ref.hpp"
#include "tilewright/epilogue/epilogue.hpp"
#include "tilewright/tile/row_span.hpp"

namespace tilewright::epilogue::detail {

/// An epilogue on the launch's target.
using Apply = FunctionRef<void(const Tile&, const AnyOutput&)>;

/// Gives the epilogue sums that belong at `to`, in as many tiles as that has matrices.
inline void write_rows(const std::array<RowMajor<const f32>, max_products>& sums,
                       const tile::detail::OutputSpan& to, Apply epilogue) {
  if (to.columns.size == 0) return;
  to.for_each_place([&](const Place& place, Index done) {
    const Range own{done, place.rows.size};
    epilogue({{sums[0].slice_rows(own), sums[1].slice_rows(own)}, place}, to.array);
  });
}

/// Likewise, as whole rows of `out` from `first` on.
inline void write_rows(const RowMajor<const f32>& sums, Index first, const AnyOutput& out,
                       Apply epilogue) {
  write_rows({sums, sums}, {out, {first, sums.rows()}, {0, out.columns()}}, epilogue);
}

}  // namespace tilewright::epilogue::detail
