#pragma once

#include <numeric>
#include <vector>

#include "tilewright/block/quantized_source.hpp"
#include "tilewright/runtime/row_shares.hpp"
#include "tilewright/runtime/weight_memory.hpp"
#include "tilewright/runtime/weight_streams.hpp"

namespace tilewright::detail {

/// The memory of [N, K] quantised weights.
struct WeightStorage {
  /// This limit keeps offsets in a panel within 32 bits, whatever the groups.
  static constexpr Index most_depth = Index{1} << 21;
  static constexpr Index most_rows = Index{1} << 31;
  static constexpr Index most_weights = Index{1} << 36;

  const tile::detail::Decoder* decoder = nullptr;
  Index n = 0;
  Index k = 0;
  Range depth{};  ///< The part of a panel that is multiplied.
  Index run = formats::unit_depth;
  std::vector<i32> order{};

  // For a format that shares scales.
  std::vector<tile::detail::Site> sites{};
  DType scale_type = DType::f32;

  Index panel_bytes = 0;
  Buffer buffer{};
  arch::WeightStreams streams = weight_streams();

  static Status check_shape(Index n, Index k) {
    if (n >= 0 && n <= most_rows && k >= 0 && k <= most_depth && n * k <= most_weights) return {};
    return invalid_value("the shape is [", n, ", ", k, "]; N must be from 0 to ", most_rows,
                         ", K from 0 to ", most_depth, ", and their product at most 2^36");
  }

  /// Allocates zeroed panels.
  Status allocate(Index bytes_per_panel) {
    // Panels are read side by side, so they must not compete for cache sets. With a stride of an
    // odd number of cache lines, only panels that are 64 apart do so.
    const bool skews = bytes_per_panel >= 2048 && bytes_per_panel % (2 * cache_line_bytes) == 0;
    panel_bytes = bytes_per_panel + (skews ? cache_line_bytes : 0);
    Result<Buffer> allocated = allocate_weights(ceil_div(n, tile::panel_width) * panel_bytes);
    TILEWRIGHT_TRY(allocated.status());
    buffer = std::move(*allocated);
    return {};
  }

  Index bytes() const {
    return buffer.size() + std::ssize(order) * bytes_of<i32> +
           std::ssize(sites) * bytes_of<tile::detail::Site>;
  }

  /// Returns the panel that holds `row`, as its column `row % 16`.
  std::byte* panel_of(Index row) const {
    return buffer.data() + row / tile::panel_width * panel_bytes;
  }

  /// For a block format, where the first column lies in the first block. A slice may cut one.
  Index first_column() const {
    return depth.begin + (std::find(order.begin(), order.end(), 0) - order.begin());
  }

  /// Calls `fill` on several threads with ranges of rows, no two of which share a panel.
  Status fill_rows(const Context& context, FunctionRef<void(Range)> fill) const {
    return fill_weights(context, k > 0 ? n : 0, tile::panel_width, buffer.size(), fill);
  }

  block::detail::QuantizedSource source(ActivationFormat activations) const {
    return {{buffer.data(), panel_bytes, decoder->block_depth, decoder->block_bytes,
             sites.empty() ? nullptr : sites.data(), scale_type, depth, n, streams},
            decoder,
            k,
            order,
            run,
            activations};
  }
};

/// Copies some rows and columns of block-format weights. A block that is cut is copied whole.
inline Result<WeightStorage> slice_blocks(const WeightStorage& from, Range rows, Range columns,
                                          const Context& context) {
  const tile::detail::Decoder& decoder = *from.decoder;
  const Index first = from.first_column() + columns.begin;
  const Index first_block = first / decoder.block_depth;
  const Index blocks =
      columns.size > 0 ? ceil_div(first + columns.size, decoder.block_depth) - first_block : 0;
  const Index lead = columns.size > 0 ? first % formats::unit_depth : 0;

  WeightStorage to{
      &decoder,
      rows.size,
      columns.size,
      {first % decoder.block_depth - lead, round_up(lead + columns.size, formats::unit_depth)}};
  if (to.depth.size != columns.size) {
    to.order.assign(static_cast<std::size_t>(to.depth.size), -1);
    std::iota(to.order.begin() + lead, to.order.begin() + lead + columns.size, 0);
  }
  TILEWRIGHT_TRY(to.allocate(blocks * decoder.block_bytes));
  TILEWRIGHT_TRY(to.fill_rows(context, [&](Range own) {
    for (Index row = own.begin; row < own.end(); ++row) {
      for (Index block = 0; block < blocks; ++block) {
        decoder.copy_column(
            from.panel_of(rows.begin + row) + (first_block + block) * decoder.block_bytes,
            (rows.begin + row) % tile::panel_width, to.panel_of(row) + block * decoder.block_bytes,
            row % tile::panel_width);
      }
    }
  }));
  return to;
}

}  // namespace tilewright::detail
