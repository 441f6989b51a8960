#pragma once

#include "tilewright/arch/vector.hpp"
#include "tilewright/core/tensor.hpp"

// The packed format of a K×N operand. It is the same for every target.

namespace tilewright::tile {

/// The columns in a panel. They fill one cache line of f32, or of bf16 pairs.
inline constexpr Index panel_width = 16;

/// Panels of 16 columns, each a stream along K. `Group` consecutive rows are interleaved, so that
/// a lane holds what one step of an atom multiplies.
template <class T, Index Group, IndexLike GroupStride = Int<panel_width * Group>>
using Panels = Tensor<T, Layout<Nested<Mode<Int<Group>, Int<1>>, Mode<Index, GroupStride>>,
                                Nested<Mode<Int<panel_width>, Int<Group>>, Mode<>>>>;

/// The Group in which weights of type T are prepacked. Pairs of bf16 suit the dot-product
/// instructions, and are also the cheapest to widen: a shift for one row and a mask for the other.
template <class T>
inline constexpr Index packed_group = std::same_as<std::remove_const_t<T>, bf16> ? 2 : 1;

namespace detail {

template <Index Group, class T, IndexLike Stride>
constexpr Panels<T, Group, Stride> panels(T* data, Index rows, Index columns, Stride group_stride,
                                          Index panel_stride) {
  return tensor(
      data, nest(mode(Int<Group>{}, Int<1>{}), mode(0, group_stride)).resized(rows),
      nest(mode(Int<panel_width>{}, Int<Group>{}), mode(0, panel_stride)).resized(columns));
}

/// Returns a panel stride that avoids powers of two. Panels are read side by side, and would
/// otherwise compete for cache sets: always in L1, and in L2 once a panel is longer than one way.
template <class T, Index Group>
constexpr Index panel_stride(Index rows) {
  const Index bytes = round_up(round_up(rows, Group) * panel_width * bytes_of<T>, 64);
  const Index l1_skew = bytes > 0 && bytes % 1024 == 0 ? 64 : 0;
  const Index l2_skew = bytes >= 65536 && bytes % 16384 == 0 ? 4096 : 0;
  return (bytes + l1_skew + l2_skew) / bytes_of<T>;
}

}  // namespace detail

/// Returns the bytes that `packed_panels` needs, including padding to whole panels and groups.
template <class T, Index Group>
constexpr Index packed_bytes(Index rows, Index columns) {
  return ceil_div(columns, panel_width) * detail::panel_stride<T, Group>(rows) * bytes_of<T>;
}

template <Index Group, class T>
constexpr Panels<T, Group> packed_panels(T* data, Index rows, Index columns) {
  return detail::panels<Group>(data, rows, columns, Int<panel_width * Group>{},
                               detail::panel_stride<T, Group>(rows));
}

/// Views a row-major matrix as Panels, with different strides and no padding.
template <class T>
constexpr Panels<T, 1, Index> as_panels(const RowMajor<T>& matrix) {
  return detail::panels<1>(matrix.data(), matrix.rows(), matrix.columns(), matrix.row_stride(),
                           panel_width);
}

namespace detail {

/// Converts between a group of rows in memory and f32 vectors.
template <class T, Index Group>
struct Codec;

template <Stored T>
struct Codec<T, 1> {
  template <arch::Vector V>
  TILEWRIGHT_INLINE static V decode(const T* group, Index /*row*/) {
    return arch::load<V>(group);
  }

  template <arch::Vector V>
  TILEWRIGHT_INLINE static void encode(const V* rows, T* group) {
    rows->store(group);
  }
};

template <>
struct Codec<bf16, 2> {
  /// Loads both rows as stored, with one pair in each lane.
  template <arch::Vector V>
  TILEWRIGHT_INLINE static V raw(const bf16* group) {
    return V::load(reinterpret_cast<const f32*>(group));
  }

  template <arch::Vector V>
  TILEWRIGHT_INLINE static V decode(const bf16* group, Index row) {
    if (row == 0) return raw<V>(group).template shift_left<16>();
    return raw<V>(group) & arch::from_bits<V>(0xffff0000);
  }

  /// The rows must hold bf16 values: nothing is rounded.
  template <arch::Vector V>
  TILEWRIGHT_INLINE static void encode(const V* rows, bf16* group) {
    (rows[0].template shift_right<16>() | rows[1]).store(reinterpret_cast<f32*>(group));
  }
};

}  // namespace detail
}  // namespace tilewright::tile
