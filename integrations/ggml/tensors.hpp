#pragma once

#include <algorithm>
#include <bit>
#include <optional>

#include "ggml-cpp.h"
#include "tilewright/core/array.hpp"

// Reading ggml's tensors. ggml numbers axes from the innermost, as an ArrayLayout does.

namespace tilewright::ggml {

using Node = const ggml_tensor*;

inline std::optional<DType> float_type(ggml_type type) {
  if (type == GGML_TYPE_F32) return DType::f32;
  if (type == GGML_TYPE_F16) return DType::f16;
  return type == GGML_TYPE_BF16 ? std::optional(DType::bf16) : std::nullopt;
}

/// Returns the stride of an axis, in elements.
inline Index stride_of(Node tensor, int axis) {
  return static_cast<Index>(tensor->nb[axis] / ggml_type_size(tensor->type));
}

/// Whether `array_of` can view the tensor.
inline bool is_floats(Node tensor) {
  return float_type(tensor->type) && std::ranges::all_of(tensor->nb, [&](std::size_t stride) {
           return stride % ggml_type_size(tensor->type) == 0;
         });
}

/// Whether it is floats, and each row is contiguous.
inline bool is_float_rows(Node tensor) { return is_floats(tensor) && stride_of(tensor, 0) == 1; }

/// Views the first `rank` axes of a tensor of floats.
inline AnyOutput array_of(Node tensor, int rank = GGML_MAX_DIMS) {
  ArrayLayout layout;
  for (int axis = 0; axis < rank; ++axis)
    layout.set(axis, tensor->ne[axis], stride_of(tensor, axis));
  return {tensor->data, float_type(tensor->type).value_or(DType::f32), layout};
}

/// Views the bytes from a tensor's first to its last, whatever its type.
inline Array<u8> memory_of(Node tensor) {
  return array(static_cast<u8*>(tensor->data), {static_cast<Index>(ggml_nbytes(tensor))});
}

inline bool overlap(Node one, Node other) {
  const auto range = [](Node tensor) {
    return Range{std::bit_cast<Index>(tensor->data), static_cast<Index>(ggml_nbytes(tensor))};
  };
  return intersection(range(one), range(other)).size > 0;
}

/// Returns the tensor that owns the memory.
inline Node owner_of(Node tensor) {
  return tensor->view_src != nullptr ? tensor->view_src : tensor;
}

/// Whether the node only describes memory, and computes nothing.
inline bool is_view(Node node) {
  return node->op == GGML_OP_NONE || node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE ||
         node->op == GGML_OP_PERMUTE || node->op == GGML_OP_TRANSPOSE;
}

/// Whether it is a contiguous tensor that no node computes, as weights are.
inline bool is_leaf(Node tensor) {
  return tensor->op == GGML_OP_NONE && tensor->view_src == nullptr && ggml_is_contiguous(tensor);
}

/// Returns memory for some tensors and a graph of them. The tensors get no data.
inline ggml_context_ptr make_context(std::size_t tensors) {
  return ggml_context_ptr(
      ggml_init({tensors * ggml_tensor_overhead() + ggml_graph_overhead_custom(tensors, false),
                 nullptr, true}));
}

template <class T>
T parameter(Node node, int number) {
  return std::bit_cast<T>(node->op_params[number]);
}

/// Whether the node has at most this many sources and parameters. ggml extends its operators with
/// new ones that are null by default, and a node that uses any of those must be left to ggml.
inline bool has_at_most(Node node, int sources, int parameters) {
  const auto is_unset = [](auto value) { return !value; };
  return std::all_of(node->src + sources, std::end(node->src), is_unset) &&
         std::all_of(node->op_params + parameters, std::end(node->op_params), is_unset);
}

}  // namespace tilewright::ggml
