#pragma once

#include <vector>

#include "ggml-backend.h"
#include "tensors.hpp"
#include "tilewright/ops/weights.hpp"

// The device's two types of buffer. The plain one has ggml's layout. The packed one packs each
// matrix as it is loaded, and leaves the tensor's own memory untouched.
//
// Neither says that it is host memory. llama.cpp would then leave the cache out when it fits the
// context to the device's memory.

namespace tilewright::ggml {

ggml_backend_buffer_type_t plain_buffer_type();
ggml_backend_buffer_type_t packed_buffer_type();

/// Whether it is a matrix or a stack of them, of a type that the library can pack.
bool is_packable(Node tensor);

/// Packs each matrix of a packable tensor, whose bytes are at `data`.
Result<std::vector<ops::Weights>> pack_matrices(Node tensor, const void* data,
                                                const Context& context);

/// Whether the tensor, or what it is a view of, lies in a packed buffer.
bool is_in_packed_buffer(Node tensor);

/// Returns the tensor's packed matrices, or none if its own memory holds it.
std::vector<ops::Weights> packed_matrices(Node tensor);

/// Makes sure that the memory of a tensor holds it, for good. Quantised weights cannot go back.
Status unpack(Node tensor);

/// Returns a number that changes whenever a tensor is packed or unpacked.
std::uint64_t packing_generation();

}  // namespace tilewright::ggml
