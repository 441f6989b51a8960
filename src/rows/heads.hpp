#pragma once

#include "row_work.hpp"
#include "tilewright/ops/rope.hpp"
#include "tilewright/tile/rotation.hpp"

// What `rope` and a cache's `write` share: both take each head of each token through a rotation.

namespace tilewright::ops::detail {

using tilewright::detail::most_head_size;

/// Checks the shapes of a rotation of an `x` of [..., heads, size].
Status check_rope(const Rope& rope, const AnyArray& x);

/// A token whose slot is negative may have any position.
Status check_positions(const Rope& rope, std::span<const Index> slots = {});

/// Calls `use(head, values)` with some of a token's heads as f32, rotated if there is a `rope`.
template <class Target, class Use>
void for_each_head(const AnyArray& x, Index token, Range heads, const Rope* rope, const Use& use) {
  alignas(cache_line_bytes) f32 values[most_head_size];
  const BatchIndex batch = x.layout().batch_index(token);
  const Range all{0, x.columns()};
  if (rope == nullptr) {
    for (Index head = heads.begin; head < heads.end(); ++head)
      use(head, tile::InputRow(x, batch, head).floats<Target>(all, values).data());
    return;
  }
  tile::detail::Rotation<Target> rotation({rope->table, {}, rope->positions.data()[token]},
                                          rope->interleaved);
  for (Index head = heads.begin; head < heads.end(); ++head) {
    tile::InputRow(x, batch, head).read<Target>(all, values);
    rotation.apply(values + rope->offset);
    use(head, values);
  }
}

}  // namespace tilewright::ops::detail
