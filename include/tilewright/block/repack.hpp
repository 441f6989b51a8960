#pragma once

#include <cstring>

#include "tilewright/block/workload.hpp"
#include "tilewright/core/array.hpp"

namespace tilewright::block::detail {

/// Returns an odd number of cache lines, so that successive rows use all the cache sets.
inline Index spread_stride_bytes(Index length, DType dtype) {
  return (ceil_div(length * element_bytes(dtype), cache_line_bytes) | 1) * cache_line_bytes;
}

/// Lays out an array of this shape in `memory`, with all its rows `spread_stride_bytes` apart.
inline AnyOutput spread_rows(ArrayLayout shape, DType dtype, std::byte* memory) {
  Index stride = spread_stride_bytes(shape.extent(0), dtype) / element_bytes(dtype);
  shape.set(0, shape.extent(0), 1);
  for (int axis = 1; axis < shape.rank(); stride *= shape.extent(axis++)) {
    shape.set(axis, shape.extent(axis), stride);
  }
  return {memory, dtype, shape};
}

/// Views the same memory as one matrix of bf16 that has the rows of the whole batch.
inline RowMajor<bf16> spread_bf16_rows(Index rows, Index columns, std::byte* memory) {
  return row_major(reinterpret_cast<bf16*>(memory), rows, columns,
                   spread_stride_bytes(columns, DType::bf16) / bytes_of<bf16>);
}

/// A copy of a whole operand that has a contiguous axis, and whose other stride does not alias.
class Repacked {
 public:
  /// The room that a copy takes: a whole number of cache lines.
  static Index bytes(Index rows, Index columns, const OperandForm& form) {
    if (form.storage == Storage::columns) std::swap(rows, columns);
    return form.matrices * rows * spread_stride_bytes(columns, form.dtype);
  }

  Repacked(const AnyArray& source, Storage storage, std::byte* memory)
      : by_columns_(storage == Storage::columns),
        source_(by_columns_ ? source.transposed() : source),
        copy_(spread_rows(source_.layout(), source.dtype(), memory)) {}

  AnyArray array() const { return by_columns_ ? copy_.transposed() : copy_; }

  /// Copies one worker's share.
  void fill(Index worker, Index workers) const {
    const Range runs = even_part(source_.layout().batch_count() * source_.rows(), workers, worker);
    for (Index run = runs.begin; run < runs.end(); ++run) {
      const Place place{source_.layout().batch_index(run / source_.rows()),
                        {run % source_.rows(), 1},
                        {0, source_.columns()}};
      source_.visit(place, [&]<class T>(const Matrix<const T>& from) {
        T* const to = copy_.at<T>(place).data();
        const Index length = has_contiguous_rows(from) ? from.columns() : 1;
        for (Index column = 0; column < from.columns(); column += length) {
          std::memcpy(to + column, static_cast<const void*>(from.address(0, column)),
                      static_cast<std::size_t>(length) * sizeof(T));
        }
      });
    }
  }

 private:
  bool by_columns_;
  AnyArray source_;
  AnyOutput copy_;
};

}  // namespace tilewright::block::detail
