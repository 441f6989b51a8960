#pragma once

#include "tilewright/device/graph/node.hpp"
#include "tilewright/ops/kv_cache.hpp"

namespace tilewright::ops::detail {

/// One side of a write to a cache: the keys or the values. Everything is borrowed.
struct CacheWrite {
  std::string_view name;
  const AnyArray& tokens;
  const Rope* rope;  ///< May be null.
  const AnyOutput& stored;
  const std::optional<AnyOutput>& scales;
  bool chooses_scales;
};

/// Where a slot is among the blocks of `stored`.
inline BatchIndex token_at(const AnyOutput& stored, Index slot) {
  const Index block_size = stored.layout().extent(2);
  return {slot % block_size, slot / block_size};
}

/// Refuses the first finite element that the cache would turn into infinity, or clip. NaN and
/// infinity in the tokens pass. The shapes, slots and rotation must have been checked.
///
/// A graph that is recording gets the check, as a call that uses `arrays()`.
Status check_range(std::span<const CacheWrite> sides, std::span<const Index> slots,
                   FunctionRef<GraphArrays()> arrays, const Context& context);

}  // namespace tilewright::ops::detail
