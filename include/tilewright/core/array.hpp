#pragma once

#include <array>
#include <initializer_list>
#include <span>
#include <string>
#include <type_traits>

#include "tilewright/core/element.hpp"
#include "tilewright/core/tensor.hpp"

namespace tilewright {

inline constexpr int max_rank = 8;

/// Coordinates along the axes that come before a matrix's two, innermost first.
using BatchIndex = std::array<Index, max_rank - 2>;

/// A rectangle of elements in one matrix of a batch.
struct Place {
  BatchIndex batch{};
  Range rows;
  Range columns;

  Place transposed() const { return {batch, columns, rows}; }

  friend bool operator==(const Place&, const Place&) = default;
};

/// A layout whose rank is known at run time.
///
/// Axes are numbered from the innermost: 0 is the columns, 1 the rows, and the rest are batch
/// axes. Axes past the rank have extent 1, and every axis of extent 1 has stride 0, so an array
/// broadcasts as in NumPy by being indexed with a larger array's coordinates.
class ArrayLayout {
 public:
  ArrayLayout() { axes_.fill({1, 0}); }

  /// `shape` and `strides` are outermost first. Without strides, the layout is contiguous.
  explicit ArrayLayout(std::span<const Index> shape, std::span<const Index> strides = {})
      : ArrayLayout() {
    rank_ = static_cast<int>(shape.size());
    well_formed_ = rank_ <= max_rank && (strides.empty() || strides.size() == shape.size());
    std::uint64_t contiguous = 1;  // Unsigned, because an oversized shape is only rejected later.
    for (int axis = 0; well_formed_ && axis < rank_; ++axis) {
      const auto position = static_cast<std::size_t>(rank_ - 1 - axis);
      set(axis, shape[position],
          strides.empty() ? static_cast<Index>(contiguous) : strides[position]);
      contiguous *= static_cast<std::uint64_t>(shape[position]);
    }
  }

  template <class... Extents, class... Strides>
  ArrayLayout(const Layout<Mode<Extents, Strides>...>& layout)
      : ArrayLayout(layout.apply([](const auto&... modes) {
          return ArrayLayout(std::array{Index{modes.extent}...},
                             std::array{Index{modes.stride}...});
        })) {}

  /// Returns false if the layout was given over max_rank axes, or not one stride for each.
  bool well_formed() const { return well_formed_; }

  int rank() const { return rank_; }
  Index extent(int axis) const { return axes_[static_cast<std::size_t>(axis)].extent; }
  Index stride(int axis) const { return axes_[static_cast<std::size_t>(axis)].stride; }

  bool empty() const {
    return std::any_of(axes_.begin(), axes_.end(), [](Mode<> axis) { return axis.extent == 0; });
  }

  /// Sets one axis, and raises the rank if needed to include it.
  void set(int axis, Index extent, Index stride) {
    axes_[static_cast<std::size_t>(axis)] = {extent, extent == 1 ? 0 : stride};
    rank_ = std::max(rank_, axis + 1);
  }

  /// Returns a copy with an axis of extent 1 inserted. Exceeding max_rank makes it ill-formed.
  ArrayLayout with_axis(int axis) const {
    ArrayLayout result = *this;
    result.rank_ = std::max(rank_, axis) + 1;
    result.well_formed_ = well_formed_ && result.rank_ <= max_rank;
    for (int i = axis + 1; i < max_rank; ++i) {
      if (i <= rank_) result.set(i, extent(i - 1), stride(i - 1));
    }
    result.set(axis, 1, 0);
    return result;
  }

  /// Returns a copy with `axis` removed.
  ArrayLayout without_axis(int axis) const {
    ArrayLayout result = *this;
    for (int i = axis; i + 1 < max_rank; ++i) result.set(i, extent(i + 1), stride(i + 1));
    result.set(max_rank - 1, 1, 0);
    result.rank_ = axis < rank_ ? rank_ - 1 : rank_;
    return result;
  }

  /// Returns a copy with rows and columns swapped.
  ArrayLayout transposed() const {
    ArrayLayout result = *this;
    result.set(0, extent(1), stride(1));
    result.set(1, extent(0), stride(0));
    return result;
  }

  Index batch_count() const {
    Index count = 1;
    for (int axis = 2; axis < rank_; ++axis) count *= extent(axis);
    return count;
  }

  /// Returns the batch coordinates of matrix number `number`.
  BatchIndex batch_index(Index number) const {
    BatchIndex index{};
    for (int axis = 2; axis < rank_; ++axis) {
      index[static_cast<std::size_t>(axis - 2)] = number % extent(axis);
      number /= extent(axis);
    }
    return index;
  }

  /// Returns the number of the matrix at `index`, which may be from a larger, broadcast batch.
  Index batch_number(const BatchIndex& index) const {
    Index number = 0;
    for (int axis = rank_ - 1; axis >= 2; --axis) {
      if (extent(axis) != 1)
        number = number * extent(axis) + index[static_cast<std::size_t>(axis - 2)];
    }
    return number;
  }

  Index batch_offset(const BatchIndex& index) const {
    Index offset = 0;
    for (int axis = 2; axis < rank_; ++axis) {
      offset += index[static_cast<std::size_t>(axis - 2)] * stride(axis);
    }
    return offset;
  }

  Layout<Mode<>, Mode<>> matrix() const { return Layout(axes_[1], axes_[0]); }

  /// Formats the shape for messages, as in "[2, 3]".
  [[gnu::cold]] std::string shape_text() const {
    std::string text;
    for (int axis = std::min(rank_, max_rank) - 1; axis >= 0; --axis) {
      text += std::to_string(extent(axis)) + (axis > 0 ? ", " : "");
    }
    return "[" + text + "]";
  }

 private:
  std::array<Mode<>, max_rank> axes_;
  int rank_ = 0;
  bool well_formed_ = true;
};

namespace detail {

/// Returns a contiguous layout whose extents are `extent(axis)`.
template <class Extent>
ArrayLayout contiguous_layout(int rank, const Extent& extent) {
  std::array<Index, max_rank> shape{};
  const auto used = std::span(shape).first(static_cast<std::size_t>(rank));
  for (Index& size : used) size = extent(--rank);
  return ArrayLayout(used);
}

}  // namespace detail

/// A non-owning view of a batch of matrices with any strides. Operators take these.
///
/// T is an element type, or void if the type is known only at run time; either may be const.
template <class T>
class Array {
  static constexpr bool typed = !std::is_void_v<T>;

  template <class U>
  using Like = std::conditional_t<std::is_const_v<T>, const U, U>;

 public:
  using Value = T;

  Array() = default;

  Array(T* data, DType dtype, const ArrayLayout& layout) requires(!typed)
      : data_(data), dtype_(dtype), layout_(layout) {}

  template <class U>
  Array(U* data, const ArrayLayout& layout) requires std::convertible_to<U*, T*>
      : data_(data), dtype_(dtype_of<std::remove_const_t<U>>), layout_(layout) {}

  template <class U, std::convertible_to<ArrayLayout> L>
  Array(const Tensor<U, L>& tensor) requires std::convertible_to<U*, T*>
      : Array(tensor.data(), tensor.layout()) {}

  template <class U>
  Array(const Array<U>& other) requires std::convertible_to<U*, T*>
      : data_(other.data()), dtype_(other.dtype()), layout_(other.layout()) {}

  T* data() const { return data_; }
  DType dtype() const { return dtype_; }
  const ArrayLayout& layout() const { return layout_; }
  Index rows() const { return layout_.extent(1); }
  Index columns() const { return layout_.extent(0); }

  Array with_layout(const ArrayLayout& layout) const {
    Array result = *this;
    result.layout_ = layout;
    return result;
  }

  /// Returns the array that begins at this row of this matrix, and has the given layout.
  Array from(const BatchIndex& batch, Index row, const ArrayLayout& layout) const {
    Array result = with_layout(layout);
    const Index offset = layout_.batch_offset(batch) + row * layout_.stride(1);
    if constexpr (typed) {
      result.data_ += offset;
    } else {
      result.data_ = static_cast<Like<std::byte>*>(data_) + offset * element_bytes(dtype_);
    }
    return result;
  }

  Array transposed() const { return with_layout(layout_.transposed()); }

  /// Returns a typed view. U must be the type that `dtype()` names.
  template <Stored U>
  Array<Like<U>> as() const {
    return {static_cast<Like<U>*>(data_), layout_};
  }

  /// Returns the elements at `place`. U must be the type that `dtype()` names.
  template <class U = T>
  Matrix<Like<U>> at(const Place& place) const {
    auto* first = static_cast<Like<U>*>(data_) + layout_.batch_offset(place.batch);
    return Matrix<Like<U>>(first, layout_.matrix()).slice(place.rows, place.columns);
  }

  /// Calls `function` with the elements at `place`, as a Matrix of their real type. If that is
  /// known only at run time, it must be an Element.
  template <class Function>
  void visit(const Place& place, const Function& function) const {
    if constexpr (typed) {
      function(at(place));
    } else {
      with_element(dtype_, [&]<class U>(U) { function(at<U>(place)); });
    }
  }

  /// Like `visit`, but the run-time type may be any Number.
  template <class Function>
  void visit_numbers(const Place& place, const Function& function) const {
    if constexpr (typed) {
      function(at(place));
    } else {
      with_number(dtype_, [&]<class U>(U) { function(at<U>(place)); });
    }
  }

  /// Returns the first element at `place` as f32. The array may hold any Number.
  f32 first_at(const Place& place) const {
    return with_number(dtype_, [&]<class U>(U) {
      return read_element(Array<const void>(*this).template at<U>(place).data());
    });
  }

 private:
  T* data_ = nullptr;
  DType dtype_ = DType::f32;
  ArrayLayout layout_;
};

using AnyArray = Array<const void>;
using AnyOutput = Array<void>;

/// `shape` and `strides` are outermost first, and strides count elements. Without strides, the
/// array is contiguous.
template <class T>
Array<T> array(T* data, std::initializer_list<Index> shape,
               std::initializer_list<Index> strides = {}) {
  return {data, ArrayLayout(shape, strides)};
}

/// Views a range of one axis of an array. Axes are numbered from the innermost.
template <class T>
Array<T> part_of(const Array<T>& whole, int axis, Range range) {
  ArrayLayout along;
  along.set(1, whole.layout().extent(axis), whole.layout().stride(axis));
  ArrayLayout layout = whole.layout();
  layout.set(axis, range.size, layout.stride(axis));
  return whole.with_layout(along).from({}, range.begin, layout);
}

namespace detail {

/// Returns a view with the axes of heads and tokens swapped.
template <class T>
Array<T> swap_heads(const Array<T>& array) {
  ArrayLayout layout = array.layout();
  layout.set(1, array.layout().extent(2), array.layout().stride(2));
  layout.set(2, array.layout().extent(1), array.layout().stride(1));
  return array.with_layout(layout);
}

}  // namespace detail
}  // namespace tilewright
