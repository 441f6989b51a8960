#pragma once

#include <optional>
#include <span>
#include <utility>

#include "tilewright/core/limits.hpp"
#include "tilewright/core/overlap.hpp"
#include "tilewright/core/scaled_array.hpp"
#include "tilewright/core/status.hpp"

// Checks of arguments that every operator shares. Each error names the argument.

namespace tilewright::detail {

/// The element types that an argument may have.
enum class Kinds : std::uint8_t {
  floats,
  bytes,
  integers,
  floats_or_bytes,
  numbers,
  small_floats,
  cached,
  any
};

constexpr bool admits(Kinds kinds, DType dtype) {
  const bool integer = is_byte(dtype) || dtype == DType::i32;
  switch (kinds) {
    case Kinds::floats:
      return is_element(dtype);
    case Kinds::bytes:
      return is_byte(dtype);
    case Kinds::integers:
      return integer;
    case Kinds::floats_or_bytes:
      return is_element(dtype) || is_byte(dtype);
    case Kinds::numbers:
      return is_element(dtype) || integer;
    case Kinds::small_floats:
      return !is_element(dtype) && !integer;
    case Kinds::cached:
      return dtype != DType::u8 && dtype != DType::i32;
    case Kinds::any:
      break;
  }
  return true;
}

/// The types in which keys and values may be stored.
template <class T>
concept Cached = Stored<T> && admits(Kinds::cached, dtype_of<T>);

/// Lists the types that `kinds` admits, as in "a, b or c". `name` spells each type.
template <class Name>
std::string list_of(Kinds kinds, const Name& name) {
  std::string list;
  std::string_view last;
  for (std::size_t i = 0; i < dtype_names.size(); ++i) {
    if (!admits(kinds, static_cast<DType>(i))) continue;
    list.append(list.empty() ? "" : ", ").append(std::exchange(last, name(static_cast<DType>(i))));
  }
  return list.append(" or ").append(last);
}

inline Status check_type(std::string_view name, DType dtype, Kinds kinds) {
  if (admits(kinds, dtype)) return {};
  return invalid_type(name, " is ", name_of(dtype), "; it must be ",
                      list_of(kinds, [](DType other) { return name_of(other); }));
}

inline Status check_array(std::string_view name, const AnyArray& array,
                          Kinds kinds = Kinds::floats) {
  if (!admits(kinds, array.dtype())) return check_type(name, array.dtype(), kinds);
  const ArrayLayout& layout = array.layout();
  if (!layout.well_formed()) {
    return invalid_value(name, " has ", layout.rank(), " dimensions; it must have at most ",
                         max_rank, ", and one stride for each");
  }
  Index elements = 1;
  for (int axis = 0; axis < layout.rank(); ++axis) {
    const Index extent = layout.extent(axis);
    Index reach = 0;
    if (extent < 0) {
      return invalid_value(name, " has shape ", layout.shape_text(), "; no size may be negative");
    }
    if (__builtin_mul_overflow(elements, std::max<Index>(extent, 1), &elements) ||
        __builtin_mul_overflow(extent, layout.stride(axis), &reach) || elements > max_elements ||
        reach > max_elements || reach < -max_elements) {
      return invalid_value(name, " has shape ", layout.shape_text(),
                           "; its size and strides must stay within 2^52 elements");
    }
  }
  if (array.data() == nullptr && !layout.empty()) {
    return invalid_value(name, " is null, but has shape ", layout.shape_text());
  }
  return {};
}

inline Status check_matrix(std::string_view name, const AnyArray& array, Index rows, Index columns,
                           Kinds kinds = Kinds::floats) {
  TILEWRIGHT_TRY(check_array(name, array, kinds));
  if (array.layout().rank() == 2 && array.rows() == rows && array.columns() == columns) return {};
  return invalid_value(name, " has shape ", array.layout().shape_text(), "; it must be [", rows,
                       ", ", columns, "]");
}

inline Status check_within(std::string_view name, Range range, Index extent) {
  if (range.begin >= 0 && range.size >= 0 && range.size <= extent - range.begin) return {};
  return invalid_value(range.size, " ", name, " from ", range.begin,
                       " are asked for; they must be among the ", extent, " that there are");
}

inline Status check_whole_blocks(Index k, std::string_view format, Index depth) {
  if (k % depth == 0) return {};
  return invalid_value("K is ", k, "; it must be a multiple of ", depth,
                       ", the size of a block of ", format);
}

inline Status check_writable(std::string_view name, const AnyArray& array) {
  if (!may_overlap_itself(array.layout())) return {};
  return invalid_value(name, " has elements that share memory, as a broadcast array does; each ",
                       "element of an output must have its own");
}

inline Status check_disjoint(std::string_view written_name, const AnyArray& written,
                             std::string_view name, const AnyArray& array) {
  if (!may_overlap(written, array)) return {};
  return invalid_value(written_name, " overlaps ", name, "; they must be in separate memory");
}

/// Returns whether `array` broadcasts to `target`, ignoring the axes below `first_axis`.
inline bool broadcasts(const ArrayLayout& array, const ArrayLayout& target, int first_axis = 0) {
  for (int axis = first_axis; axis < array.rank(); ++axis) {
    if (array.extent(axis) != 1 && array.extent(axis) != target.extent(axis)) return false;
  }
  return true;
}

inline bool same_shape(const ArrayLayout& first, const ArrayLayout& second) {
  return broadcasts(first, second) && broadcasts(second, first);
}

/// Checks that `array` is valid and has the rank and extents of `shape`.
inline Status check_shaped(std::string_view name, const AnyArray& array, const ArrayLayout& shape,
                           Kinds kinds = Kinds::floats) {
  TILEWRIGHT_TRY(check_array(name, array, kinds));
  if (array.layout().rank() == shape.rank() && same_shape(array.layout(), shape)) return {};
  return invalid_value(name, " has shape ", array.layout().shape_text(), "; it must be ",
                       shape.shape_text());
}

inline Status check_vector(std::string_view name, const AnyArray& array, Index size) {
  return check_shaped(name, array, ArrayLayout(std::array{size}));
}

inline Status check_head_size(std::string_view name, const AnyArray& array) {
  if (array.columns() <= most_head_size) return {};
  return invalid_value(name, " has shape ", array.layout().shape_text(),
                       "; a head's size must be at most ", most_head_size);
}

/// Checks an array of keys or values, and its scales if it has any.
inline Status check_scaled(std::string_view name, const ScaledArray& array) {
  TILEWRIGHT_TRY(check_array(name, array.values, Kinds::cached));
  TILEWRIGHT_TRY(check_head_size(name, array.values));
  if (!array.scales) return {};
  // Building the scales' name allocates, so it is done only when there is an error.
  if (!check_array(name, *array.scales).ok())
    return check_array(std::string(name) + "'s scales", *array.scales);
  ArrayLayout rows = array.values.layout();
  rows.set(0, 1, 0);
  if (broadcasts(array.scales->layout(), rows)) return {};
  return invalid_value(name, "'s scales have shape ", array.scales->layout().shape_text(),
                       "; they must broadcast to ", rows.shape_text());
}

/// Checks the rank. `shape` describes the expected shape in the error message.
inline Status check_rank(std::string_view name, const ArrayLayout& layout, int rank,
                         std::string_view shape) {
  if (layout.rank() == rank) return {};
  return invalid_value(name, " has shape ", layout.shape_text(), "; it must be ", shape);
}

/// Checks that `ends` never decrease and lie from 0 to `extent`, which errors call `what`.
inline Status check_rising(std::string_view name, std::span<const Index> ends, Index extent,
                           std::string_view what) {
  Index last = 0;
  for (std::size_t i = 0; i < ends.size(); last = ends[i++]) {
    if (ends[i] < last || ends[i] > extent) {
      return invalid_value(name, "[", i, "] is ", ends[i], "; it must be from ", last,
                           i > 0 ? ", the one before," : "", " to ", extent, ", the ", what);
    }
  }
  return {};
}

/// A borrowed, optional input that an output must not overlap.
struct NamedInput {
  std::string_view name;
  std::optional<AnyArray> array;
  bool may_be_output = false;  ///< Whether the input may be the output itself (in place).
};

inline Status check_output(std::string_view name, const AnyArray& written,
                           std::initializer_list<NamedInput> inputs) {
  TILEWRIGHT_TRY(check_writable(name, written));
  for (const NamedInput& input : inputs) {
    if (input.array && !(input.may_be_output && same_elements(*input.array, written)))
      TILEWRIGHT_TRY(check_disjoint(name, written, input.name, *input.array));
  }
  return {};
}

}  // namespace tilewright::detail
