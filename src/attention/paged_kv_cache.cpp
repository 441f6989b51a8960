#include "tilewright/core/checks.hpp"
#include "tilewright/ops/kv_cache.hpp"
#include "tilewright/runtime/allocation.hpp"
#include "tilewright/runtime/scratch_allocator.hpp"
#include "tilewright/tile/panels.hpp"

namespace tilewright::ops {
namespace {

using tilewright::detail::most_head_size;
using tilewright::detail::ScratchAllocator;
using Shape = PagedKVCache::Shape;

Status check_shape(const Shape& shape) {
  constexpr Index most_rows = Index{1} << 36;
  const auto check = [](std::string_view name, Index size, Index most) {
    if (size >= 1 && size <= most) return Status();
    return invalid_value(name, " is ", size, "; it must be from 1 to ", most);
  };
  TILEWRIGHT_TRY(
      tilewright::detail::check_type("dtype", shape.dtype, tilewright::detail::Kinds::cached));
  TILEWRIGHT_TRY(check("head_dim", shape.head_dim, most_head_size));
  TILEWRIGHT_TRY(check("value_dim", shape.value_dim.value_or(1),
                       shape.latent ? shape.head_dim : most_head_size));
  TILEWRIGHT_TRY(check("num_kv_heads", shape.num_kv_heads, most_rows));
  TILEWRIGHT_TRY(check("block_size", shape.block_size, most_rows / shape.num_kv_heads));
  return check("num_blocks", shape.num_blocks, most_rows / shape.num_kv_heads / shape.block_size);
}

/// Allocates an array in which one head's part of a block is contiguous. If `transposed`, tokens
/// are its innermost axis.
AnyOutput take(ScratchAllocator& memory, const Shape& shape, Index size, DType dtype,
               bool transposed) {
  const Index page = shape.block_size * size;
  const Index block = shape.num_kv_heads * page;
  return {memory.take<std::byte>(shape.num_blocks * block * element_bytes(dtype)), dtype,
          ArrayLayout(
              std::array{shape.num_blocks, shape.block_size, shape.num_kv_heads, size},
              std::array{block, transposed ? 1 : size, page, transposed ? shape.block_size : 1})};
}

/// Lays out the cache. Keys are transposed if a block is whole panels: the scores' product then
/// reads a block in place as its B, and no sum goes across a vector's lanes.
KVCache lay_out(const Shape& shape, ScratchAllocator& memory) {
  const Index value_size = shape.value_dim.value_or(shape.head_dim);
  const bool transposed = !shape.latent && shape.block_size % tile::panel_width == 0;
  KVCache cache{take(memory, shape, shape.head_dim, shape.dtype, transposed), {}};
  ArrayLayout start_of_keys = cache.keys.layout();
  start_of_keys.set(0, value_size, 1);
  cache.values = shape.latent ? cache.keys.with_layout(start_of_keys)
                              : take(memory, shape, value_size, shape.dtype, false);
  if (!is_element(shape.dtype)) {
    cache.chooses_scales = true;
    cache.key_scales = take(memory, shape, 1, DType::f32, false);
    cache.value_scales =
        shape.latent ? cache.key_scales : take(memory, shape, 1, DType::f32, false);
  }
  return cache;
}

}  // namespace

Result<PagedKVCache> PagedKVCache::allocate(const Shape& shape) {
  TILEWRIGHT_TRY(check_shape(shape));
  ScratchAllocator counted;
  lay_out(shape, counted);
  Result<Buffer> buffer = Buffer::allocate(counted.bytes(), "the KV cache");
  TILEWRIGHT_TRY(buffer.status());
  ScratchAllocator memory(buffer->data());
  return tilewright::detail::catching_allocation([&]() -> Result<PagedKVCache> {
    KVCache cache = lay_out(shape, memory);
    cache.memory = std::make_shared<const Buffer>(std::move(*buffer));
    return PagedKVCache(std::move(cache));
  });
}

}  // namespace tilewright::ops
