#pragma once

#include <cstdint>
#include <cstdlib>

#include "tilewright/core/array.hpp"

namespace tilewright::detail {

/// The addresses that an array spans, leaving out axes whose stride is a multiple of `period`.
inline Range address_span(const AnyArray& array, Index period = 0) {
  const Index size = element_bytes(array.dtype());
  Range span{static_cast<Index>(reinterpret_cast<std::uintptr_t>(array.data())), size};
  for (int axis = 0; axis < array.layout().rank(); ++axis) {
    const Index stride = array.layout().stride(axis) * size;
    if (period != 0 && stride % period == 0) continue;
    const Index reach = (array.layout().extent(axis) - 1) * stride;
    span = {span.begin + std::min<Index>(reach, 0), span.size + std::abs(reach)};
  }
  return span;
}

/// Views indices as pairs of i32, to find what they overlap. An Array has no 64-bit type.
inline AnyArray index_pairs(const Matrix<const Index>& indices) {
  return {reinterpret_cast<const i32*>(indices.data()),
          ArrayLayout(std::array{indices.rows(), indices.columns(), Index{2}},
                      std::array{2 * indices.row_stride(), 2 * indices.column_stride(), Index{1}})};
}

/// Returns false only if the arrays share no byte. Slices of one buffer that interleave at the
/// stride of one of their axes, such as its left and right halves, are recognised as disjoint.
inline bool may_overlap(const AnyArray& first, const AnyArray& second) {
  const Range one = address_span(first);
  const Range other = address_span(second);
  if (one.end() <= other.begin || other.end() <= one.begin) return false;
  if (first.layout().empty() || second.layout().empty()) return false;

  for (const AnyArray* array : {&first, &second}) {
    for (int axis = 0; axis < array->layout().rank(); ++axis) {
      const Index period = std::abs(array->layout().stride(axis)) * element_bytes(array->dtype());
      if (period == 0) continue;
      const Range left = address_span(first, period);
      const Range right = address_span(second, period);
      const Index gap = ((right.begin - left.begin) % period + period) % period;
      if (gap >= left.size && gap + right.size <= period) return false;
    }
  }
  return true;
}

/// Returns false only if every element has an address of its own.
inline bool may_overlap_itself(const ArrayLayout& layout) {
  if (layout.empty()) return false;
  for (int axis = 0; axis < layout.rank(); ++axis) {
    if (layout.extent(axis) == 1) continue;
    const Index stride = std::abs(layout.stride(axis));
    Index finer_reach = 0;
    for (int other = 0; other < layout.rank(); ++other) {
      const Index finer = std::abs(layout.stride(other));
      if (other != axis && finer <= stride) finer_reach += (layout.extent(other) - 1) * finer;
    }
    if (stride <= finer_reach) return true;
  }
  return false;
}

/// Whether both arrays put each element at the same address, in the same type.
inline bool same_elements(const AnyArray& first, const AnyArray& second) {
  for (int axis = 0; axis < max_rank; ++axis) {
    if (first.layout().stride(axis) != second.layout().stride(axis)) return false;
  }
  return first.data() == second.data() && first.dtype() == second.dtype();
}

}  // namespace tilewright::detail
