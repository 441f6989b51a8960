#pragma once

#include "arrays.hpp"

// torch's tensors. They are read through their Python attributes, so that one build serves every
// version, and torch is never imported here.

namespace tilewright::python {

bool is_tensor(nb::handle object);

/// Converts a torch type. It returns nothing unless the operators take that type.
std::optional<DType> dtype_from_torch(nb::handle type);

BorrowedArray borrow_tensor(nb::handle tensor, std::string_view name, Access access, Kinds kinds);

/// The addresses of a tensor's storage.
Range storage_of(nb::handle tensor);

BorrowedArray new_tensor(nb::handle like, const ArrayLayout& shape, DType dtype);

}  // namespace tilewright::python
