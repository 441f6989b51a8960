#pragma once

#include "tilewright/core/named.hpp"
#include "tilewright/ops/formats.hpp"

// How the loaders and `quantize` reach the built-in formats, which are compiled once.

namespace tilewright::ops::detail {

using tilewright::detail::check_array;
using tilewright::detail::check_matrix;
using tilewright::detail::GroupedRow;
using tilewright::detail::Kinds;
using tilewright::detail::same_name;

/// Returns the GGUF block of `row` that begins at column `k`. It may build the block in `buffer`.
using GgufBlocks = FunctionRef<const u8*(Index row, Index k, u8* buffer)>;

Result<Weights> pack_gguf_blocks(std::string_view type, Index n, Index k, GgufBlocks blocks,
                                 const Context& context);

Result<Index> gguf_block_depth(std::string_view type);

/// Returns the GGUF blocks that hold the weights' columns, row by row.
Result<std::vector<u8>> unpack_gguf(const tilewright::detail::WeightStorage& storage,
                                    const Context& context);

/// Which group each of `k` columns is in.
struct Grouping {
  Index k;
  Index groups;
  Index size;                      ///< The size of a group, if groups are consecutive columns.
  std::span<const Index> g_idx{};  ///< Otherwise, each column's group. It is borrowed.

  static Grouping even(Index k, Index size) {
    size = std::clamp<Index>(size, 1, std::max<Index>(k, 1));
    return {k, ceil_div(k, size), size};
  }

  Index of(Index column) const { return g_idx.empty() ? column / size : g_idx.data()[column]; }
};

enum class CodeType : std::uint8_t { int4, int8, e4m3, e5m2 };

/// Integer codes count from 0. Without zero points, the middle code stands for zero.
struct GroupedForm {
  CodeType codes;
  bool zero_points;
  DType scale_type;
  ActivationFormat activations;
};

/// `read(row, to)` is called on several threads. The shape must have passed `check_weight_shape`.
Result<Weights> pack_groups(const GroupedForm& form, Index n, const Grouping& grouping,
                            FunctionRef<void(Index, const GroupedRow&)> read,
                            const Context& context);

inline Status check_weight_shape(Index n, Index k) {
  return tilewright::detail::WeightStorage::check_shape(n, k);
}

inline Status check_is_matrix(std::string_view name, const AnyArray& array, Kinds kinds,
                              std::string_view shape) {
  TILEWRIGHT_TRY(check_array(name, array, kinds));
  return tilewright::detail::check_rank(name, array.layout(), 2, shape);
}

/// Returns the address of an element, in an array of at most two dimensions that may broadcast.
inline const std::byte* address_in(const AnyArray& array, Index row, Index column) {
  return static_cast<const std::byte*>(array.data()) +
         array.layout().matrix()(row, column) * element_bytes(array.dtype());
}

}  // namespace tilewright::ops::detail
