#pragma once

#include <cstddef>

#include "tilewright/core/array.hpp"
#include "tilewright/core/index.hpp"

namespace tilewright::detail {

/// Puts rows an odd number of cache lines apart, so that they share no cache sets.
inline Index odd_line_stride(Index columns, DType dtype) {
  const Index line = cache_line_bytes / element_bytes(dtype);
  return columns > 0 ? (ceil_div(columns, line) | 1) * line : 0;
}

/// Allocates from a workspace in whole cache lines. Without a workspace it only counts the bytes,
/// and its pointers may be offset but not dereferenced.
class ScratchAllocator {
 public:
  explicit ScratchAllocator(std::byte* memory = nullptr)
      : first_(memory != nullptr ? reinterpret_cast<Index>(memory) : nowhere) {}

  template <class T>
  T* take(Index count) {
    T* const taken = reinterpret_cast<T*>(first_ + bytes_);  // NOLINT(*-no-int-to-ptr)
    bytes_ += round_up(count * bytes_of<T>, cache_line_bytes);
    return taken;
  }

  template <class T>
  std::span<T> take_span(Index count) {
    return {take<T>(count), static_cast<std::size_t>(count)};
  }

  RowMajor<f32> take_floats(Index rows, Index columns) {
    const Index stride = odd_line_stride(columns, DType::f32);
    return row_major(take<f32>(rows * stride), rows, columns, stride);
  }

  Index bytes() const { return bytes_; }

 private:
  static constexpr Index nowhere = Index{1} << 60;

  Index first_;
  Index bytes_ = 0;
};

inline AnyOutput take_rows(ScratchAllocator& memory, Index rows, Index columns, DType dtype) {
  const Index stride = odd_line_stride(columns, dtype);
  return {memory.take<std::byte>(rows * stride * element_bytes(dtype)), dtype,
          ArrayLayout(std::array{rows, columns}, std::array{stride, Index{1}})};
}

}  // namespace tilewright::detail
