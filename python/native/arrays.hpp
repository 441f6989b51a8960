#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "array_types.hpp"

// Views of NumPy arrays, torch tensors and DLPack objects, and new results of the same kinds.

namespace tilewright::python {

enum class Access : std::uint8_t {
  read,
  write,
  copy,  ///< It is copied into something outside autograd's graph, so it may require a gradient.
};

/// A view, and whatever keeps its memory alive.
struct BorrowedArray {
  AnyOutput view;
  nb::object owner;
};

/// A borrowed array, and how it was borrowed.
struct Loan {
  nb::object object;
  std::string name;
  Access access{};
  Kinds kinds{};
  BorrowedArray array;
};

/// Call once, when the module is loaded.
void import_array_libraries();

/// Raises an error that names the argument if `object` is not an array that operators take.
BorrowedArray borrow(nb::handle object, std::string_view name, Access access = Access::read,
                     Kinds kinds = Kinds::floats);

/// An array of int32 or int64, which is not one of the operators' types.
struct IntegerView {
  AnyOutput first_words;  ///< The first i32 of each element.
  bool is_wide;

  static IntegerView of(std::span<Index> values) {
    const ArrayLayout layout(std::array{std::ssize(values)}, std::array{Index{2}});
    return {{values.data(), DType::i32, layout}, true};
  }

  /// Copies in row-major order from a view with as many elements.
  void assign(const IntegerView& from) const;
};

/// Views `object` if it is a NumPy array or a tensor of int32 or int64.
std::optional<IntegerView> view_integers(nb::handle object, std::string_view name);

/// The addresses of the memory that a NumPy array or a tensor is a view of, or else an empty range.
Range allocation_of(nb::handle object);

/// Views a DLPack object of any type as a read-only NumPy array of raw elements, and returns that
/// with DLPack's type code and lanes. NumPy's own import knows neither bfloat16 nor 8-bit floats.
nb::tuple view_dlpack(nb::handle object, nb::handle name);

/// The element type that a string, a NumPy type or a torch type names.
DType parse_dtype(nb::handle dtype, std::string_view name = "dtype", Kinds kinds = Kinds::floats);

/// A new contiguous array, to be filled and then passed to `as_result`.
BorrowedArray new_array(nb::handle like, const ArrayLayout& shape, DType dtype);

/// Converts a filled `new_array` to the kind of object that `like` is.
nb::object as_result(nb::handle like, BorrowedArray array);

struct Indices {
  std::vector<Index> values;
  nb::object shape;
};

/// Reads an integer array or sequence.
Indices read_indices(nb::handle object, std::string_view name);

/// Copies the values into a new NumPy vector of int64.
nb::object new_indices(std::span<const Index> values);

inline ArrayLayout contiguous_like(const ArrayLayout& layout) {
  return tilewright::detail::contiguous_layout(layout.rank(),
                                               [&](int axis) { return layout.extent(axis); });
}

}  // namespace tilewright::python
