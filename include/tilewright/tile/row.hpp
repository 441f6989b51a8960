#pragma once

#include "tilewright/arch/cache_control.hpp"
#include "tilewright/core/array.hpp"
#include "tilewright/tile/lanes.hpp"

namespace tilewright::tile {

/// One row of an Array whose type is known at run time, for code that computes on f32 copies. T is
/// void, or const void.
template <class T>
class AnyRow {
  template <class U>
  using Like = std::conditional_t<std::is_const_v<T>, const U, U>;

 public:
  AnyRow(const Array<T>& array, const BatchIndex& batch, Index row)
      : data_(static_cast<Like<std::byte>*>(array.data()) +
              (array.layout().batch_offset(batch) + row * array.layout().stride(1)) *
                  element_bytes(array.dtype())),
        dtype_(array.dtype()),
        columns_(array.layout().matrix().template mode<1>()) {}

  AnyRow(T* data, DType dtype, Mode<> columns) : data_(data), dtype_(dtype), columns_(columns) {}

  /// Views row `number`, counting rows across all the matrices of the batch.
  AnyRow(const Array<T>& array, Index number)
      : AnyRow(array, array.layout().batch_index(number / array.rows()), number % array.rows()) {}

  Index size() const { return columns_.extent; }
  DType dtype() const { return dtype_; }
  bool is_contiguous() const { return columns_.stride == 1 || size() <= 1; }

  Like<std::byte>* address(Index column) const {
    return static_cast<Like<std::byte>*>(data_) + columns_(column) * element_bytes(dtype_);
  }

  AnyRow slice(Range columns) const {
    return {address(columns.begin), dtype_, columns_.resized(columns.size)};
  }

  /// Prefetches the row if it is contiguous.
  void prefetch() const {
    const Index bytes = columns_.stride == 1 ? size() * element_bytes(dtype_) : 0;
    for (Index offset = 0; offset < bytes; offset += cache_line_bytes)
      arch::prefetch_for_later(static_cast<const std::byte*>(data_) + offset);
  }

  /// Copies `columns` to `to`, times `factor`.
  template <class Target>
  [[gnu::noinline]] void read(Range columns, f32* to, f32 factor = 1) const {
    visit(columns, [&](const auto& from) {
      generate<Target>(row_major(to, 1, columns.size),
                       [from, factor](const auto& lanes)
                           TILEWRIGHT_INLINE { return lanes.read(from) * factor; });
    });
  }

  /// Returns `columns` as f32: in place if they are contiguous f32, or else copied to `buffer`.
  template <class Target>
  RowMajor<const f32> floats(Range columns, f32* buffer) const {
    if (dtype_ == DType::f32 && columns_.stride == 1)
      return row_major(static_cast<const f32*>(data_) + columns.begin, 1, columns.size);
    read<Target>(columns, buffer);
    return row_major(buffer, 1, columns.size);
  }

  /// Sets `columns` to `from`, times `factor`.
  template <class Target>
  [[gnu::noinline]] void write(Range columns, const f32* from, f32 factor = 1) const {
    visit(columns, [&](const auto& to) {
      generate<Target>(to, [from = row_major(from, 1, columns.size), factor](const auto& lanes)
                               TILEWRIGHT_INLINE { return lanes.read(from) * factor; });
    });
  }

 private:
  template <class Function>
  void visit(Range columns, const Function& function) const {
    with_stored(dtype_, [&]<class U>(U) {
      function(Matrix<Like<U>>(static_cast<Like<U>*>(data_), Layout(mode(1, 0), columns_))
                   .slice_columns(columns));
    });
  }

  T* data_;
  DType dtype_;
  Mode<> columns_;
};

using InputRow = AnyRow<const void>;
using OutputRow = AnyRow<void>;

namespace detail {

/// A row of any length is computed in pieces of this many f32, which fit on the stack.
inline constexpr Index row_piece = 1024;

template <class Function>
void for_each_piece(Index size, const Function& function) {
  for (Index first = 0; first < size; first += row_piece)
    function(Range{0, size}.part(first, row_piece));
}

/// Copies a row, converting its type. Rows of the same type are copied bit for bit.
template <class Target>
void copy_row(const InputRow& from, const OutputRow& to) {
  if (from.dtype() == to.dtype()) {
    const Index run = from.is_contiguous() && to.is_contiguous() ? from.size() : 1;
    const auto bytes = static_cast<std::size_t>(run * element_bytes(to.dtype()));
    for (Index column = 0; column < from.size(); column += run)
      std::memcpy(to.address(column), from.address(column), bytes);
    return;
  }
  if (to.dtype() == DType::f32 && to.is_contiguous())
    return from.read<Target>({0, from.size()}, reinterpret_cast<f32*>(to.address(0)));

  alignas(cache_line_bytes) f32 buffer[row_piece];
  for_each_piece(from.size(), [&](Range piece) {
    to.write<Target>(piece, from.floats<Target>(piece, buffer).data());
  });
}

/// to += factor × from, for rows of one length. Use it inside `Target::enter`.
template <arch::Vector V>
TILEWRIGHT_INLINE inline void add_multiple(const RowMajor<f32> to, f32 factor,
                                           const RowMajor<const f32> from) {
  for_each_in_row<V>(0, {0, to.columns()}, [&](const auto& lanes) TILEWRIGHT_INLINE {
    lanes.write(multiply_add(V::splat(factor), lanes.read(from), lanes.read(to)), to);
  });
}

}  // namespace detail
}  // namespace tilewright::tile
