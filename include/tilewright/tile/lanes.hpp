#pragma once

#include "tilewright/arch/vector.hpp"
#include "tilewright/core/tensor.hpp"

namespace tilewright::tile {

/// The elements of one row that a vector covers. `count` is an Int when they fill the vector.
template <arch::Vector V, IndexLike Count>
struct Lanes {
  using Vector = V;

  Index row;
  Index column;
  Count count;

  /// Loads the elements from `matrix`. Lanes past `count` are zero.
  template <class T>
  TILEWRIGHT_INLINE V read(const RowMajor<T>& matrix) const {
    if constexpr (std::same_as<Count, Index>) {
      return arch::load_first<V>(matrix.address(row, column), count);
    } else {
      return arch::load<V>(matrix.address(row, column));
    }
  }

  template <class T>
  TILEWRIGHT_INLINE V read(const Matrix<T>& matrix) const {
    if (matrix.column_stride() == 1) [[likely]] {
      return read(as_row_major(matrix));
    }
    std::array<std::remove_const_t<T>, V::lanes> gathered{};
    copy_strided(matrix.address(row, column), matrix.column_stride(), gathered.data(), 1);
    return arch::load<V>(gathered.data());
  }

  template <class T>
  TILEWRIGHT_INLINE void write(const V& value, const RowMajor<T>& matrix) const {
    if constexpr (std::same_as<Count, Index>) {
      arch::store_first(value, matrix.address(row, column), count);
    } else {
      arch::store(value, matrix.address(row, column));
    }
  }

  template <class T>
  TILEWRIGHT_INLINE void write(const V& value, const Matrix<T>& matrix) const {
    if (matrix.column_stride() == 1) [[likely]] {
      return write(value, as_row_major(matrix));
    }
    std::array<T, V::lanes> scattered;
    arch::store(value, scattered.data());
    copy_strided(scattered.data(), 1, matrix.address(row, column), matrix.column_stride());
  }

 private:
  template <class T>
  void copy_strided(const T* from, Index from_stride, T* to, Index to_stride) const {
    for (Index lane = 0; lane < count; ++lane) {
      std::memcpy(static_cast<void*>(to + lane * to_stride),
                  static_cast<const void*>(from + lane * from_stride), sizeof(T));
    }
  }
};

/// Returns a vector whose lanes hold 0, 1, 2 and so on.
template <arch::Vector V>
TILEWRIGHT_INLINE inline V lane_numbers() {
  static constexpr auto numbers = [] {
    std::array<f32, V::lanes> rising{};
    for (std::size_t i = 0; i < rising.size(); ++i) rising[i] = static_cast<f32>(i);
    return rising;
  }();
  return V::load(numbers.data());
}

/// Calls `function` with the Lanes of each vector in part of a row. Use it inside `Target::enter`.
template <arch::Vector V, class Function>
TILEWRIGHT_INLINE inline void for_each_in_row(Index row, Range columns, const Function& function) {
  Index column = columns.begin;
  for (; column + V::lanes <= columns.end(); column += V::lanes) {
    function(Lanes<V, Int<V::lanes>>{row, column, {}});
  }
  if (column < columns.end()) function(Lanes<V, Index>{row, column, columns.end() - column});
}

/// Sets each vector of `out` to `function(lanes)`, in one function compiled for Target.
template <class Target, class Out, class Function>
void generate(const Out& out, const Function& function) {
  Target::enter([=]() TILEWRIGHT_INLINE {
    // No store can alias these local copies, so they stay in registers.
    const Out target = out;
    const Function value = function;
    for (Index row = 0; row < target.rows(); ++row) {
      for_each_in_row<typename Target::Vector>(
          row, {0, target.columns()},
          [&](const auto& lanes) TILEWRIGHT_INLINE { lanes.write(value(lanes), target); });
    }
  });
}

/// Returns a function for `generate` that reads `matrix`, with a fast path for column stride 0.
template <class T>
auto reader(const Matrix<const T>& matrix) {
  return [matrix]<class L>(const L& lanes) TILEWRIGHT_INLINE {
    if (matrix.column_stride() != 0) return lanes.read(matrix);
    return L::Vector::splat(read_element(matrix.address(lanes.row, 0)));
  };
}

/// Copies between matrices of one shape, with any strides and element types.
template <class Target, class In, class Out>
void copy(const In& in, const Out& out) {
  generate<Target>(out, [in](const auto& lanes) TILEWRIGHT_INLINE { return lanes.read(in); });
}

}  // namespace tilewright::tile
