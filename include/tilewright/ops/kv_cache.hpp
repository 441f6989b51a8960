#pragma once

#include "tilewright/ops/rope.hpp"
#include "tilewright/runtime/buffer.hpp"

// A pool of blocks of keys and values. A token's slot is block × block size + its offset there. On
// an error, nothing has been written.

namespace tilewright::ops {

/// A view of a PagedKVCache, or of the caller's own arrays.
struct KVCache {
  /// [blocks, block size, heads, size], with any strides, of floats, i8 or 8-bit floats.
  AnyOutput keys;
  AnyOutput values;

  /// The scales, laid out as in a ScaledArray.
  std::optional<AnyOutput> key_scales{};
  std::optional<AnyOutput> value_scales{};

  /// Whether `write` chooses each row's scale, so that the row fills its type's range. If not, it
  /// divides by the existing scales.
  bool chooses_scales = false;

  /// A PagedKVCache's memory, which its views and the graphs that use it keep alive.
  std::shared_ptr<const Buffer> memory{};

  /// Whether the values are a view of the keys, as in latent attention.
  bool is_latent() const { return values.data() == keys.data() && !keys.layout().empty(); }

  Index blocks() const { return keys.layout().extent(3); }
  Index block_size() const { return keys.layout().extent(2); }
  Index heads() const { return keys.rows(); }

  Status check() const;

  /// Stores tokens of [tokens, heads, size], and rotates the keys first if asked. Negative slots
  /// are skipped, and of two tokens for one slot the later stays. A latent cache takes no `value`.
  /// A finite element that the cache's type or fixed scale cannot hold is an error.
  Status write(const AnyArray& key, const std::optional<AnyArray>& value,
               std::span<const Index> slots, const std::optional<Rope>& rotation = std::nullopt,
               const Context& context = {}) const;

  /// Reads the keys and values in `slots`, dequantised.
  Status read(std::span<const Index> slots, const AnyOutput& key, const AnyOutput& value) const;

  Status copy_block(Index from, Index to) const;
};

/// A cache that owns its memory, in the layout that attention reads fastest. It begins as zeros.
/// Copies share their memory.
class PagedKVCache : public KVCache {
 public:
  struct Shape {
    Index num_blocks;
    Index block_size;
    Index num_kv_heads;
    Index head_dim;
    DType dtype = DType::bf16;
    std::optional<Index> value_dim{};  ///< By default, `head_dim`.

    /// Whether a value is the start of its key, and takes no room.
    bool latent = false;
  };

  static Result<PagedKVCache> allocate(const Shape& shape);

  Index bytes() const { return memory->size(); }

 private:
  explicit PagedKVCache(KVCache view) : KVCache(std::move(view)) {}
};

}  // namespace tilewright::ops
