#pragma once

#include "tilewright/attention/arguments.hpp"
#include "tilewright/block/page_readers.hpp"
#include "tilewright/kernel/prices.hpp"
#include "tilewright/schedule/ragged.hpp"

namespace tilewright::attention::detail {

using tilewright::detail::even_piece;
using tilewright::detail::real;

/// Everything that has been decided about a launch of attention.
struct Recipe {
  Tiling tiling;
  Blocking blocking;
  schedule::Ragged schedule;
  int workers = 0;
  tilewright::detail::ChoiceSource source;

  /// The shares of the tallest whole block, and of the tallest that is split.
  std::array<Index, 2> samples{};

  /// Identifies the launch by one product's rows, keys and head size, and the number of products.
  ProgramKind kind(const Call& call) const {
    return {call.selection ? "sparse_attention" : "attention",
            {tiling.rows.size, tiling.depth.size, call.queries.columns()},
            tiling.batches * call.key_heads(),
            name_of(call.queries.dtype()),
            name_of(call.keys.values.dtype())};
  }
};

/// Chooses attention's tiles from the caches, and lists its blocks for the schedule.
class Planner {
 public:
  /// Everything is borrowed.
  Planner(const Call& call, const Scorer& scorer, const block::Machine& machine)
      : call_(call),
        scorer_(scorer),
        machine_(machine),
        sizes_(std::max<Index>(call.queries.columns() + call.out.columns(), 1)) {}

  Result<Recipe> recipe(const AttentionOptions& options) const {
    Recipe recipe;
    Tiling& tiling = recipe.tiling = {std::ssize(call_.sequences), {}, {call_.key_heads()}, {}};
    double cycles = 0;
    for (Index number = 0; number < tiling.batches; ++number) {
      const Index rows = call_.rows_of(number);
      const Index keys = call_.sequences.data()[number].keys.size;
      // Reading and finishing a row cost as much as a panel of keys.
      if (rows > 0)
        cycles += real(call_.key_heads()) * key_cycles(rows, most_kept(keys) + tile::panel_width);
      tiling.rows.size = std::max(tiling.rows.size, rows);
      tiling.depth.size = std::max(tiling.depth.size, keys);
    }
    const auto settled = tilewright::detail::FusedPlan::of(
        options.choice,
        {.context = options.context, .tuning = options.tuning, .kind = recipe.kind(call_)},
        machine_.isa, tile::panel_width, cycles);
    TILEWRIGHT_TRY(settled.status());
    recipe.source = settled->source;
    const Result<bool> splits = settled->may_split(options.context);
    TILEWRIGHT_TRY(splits.status());

    // Cuts between segments change no bit, so batch-invariant mode allows those.
    const Index sharers = *splits || settled->schedule == "auto" ? settled->workers : 0;
    const Blocking& size = recipe.blocking =
        blocking(*settled, tiling, sharers, options.context.resolved_batch_invariant());
    tiling.rows.block = size.rows;
    tiling.columns.block = size.heads;
    tiling.depth.block = size.keys;

    constexpr Index cycles_worth_a_piece = 20000;
    recipe.schedule = {blocks(tiling, size.batch_invariant),
                       {std::max<Index>(sharers, 1),
                        settled->forces_workers ? 1 : cycles_worth_a_piece, size.segment_tiles()}};
    const std::span<const schedule::WorkItem> items = recipe.schedule.items();
    recipe.workers = static_cast<int>(std::min<Index>(settled->workers, std::ssize(items)));
    std::array<Index, 2> tallest{};
    for (const schedule::WorkItem& item : items) {
      const Index height = rows_of(item, tiling).size * tiling.columns.range({item.column, 1}).size;
      const std::size_t sample = item.slots.size > 0 ? 1 : 0;
      if (height <= tallest[sample]) continue;
      tallest[sample] = height;
      recipe.samples[sample] = &item - items.data();
    }
    return recipe;
  }

 private:
  /// Returns the most that a query can keep of some keys. The selection's values are not read, as
  /// they may change between the replays of a graph.
  Index most_kept(Index keys) const {
    const std::optional<Selection>& selection = call_.selection;
    return selection ? std::min(keys, selection->most_pages(keys) * selection->page_keys()) : keys;
  }

  double key_cycles(Index rows, Index keys) const {
    return tilewright::detail::product_cycles(rows, real(keys) * real(sizes_), machine_.lanes);
  }

  /// Chooses the sizes of blocks and tiles. `sharers` is the number of workers that may share a
  /// block, or 0 if none may be split.
  Blocking blocking(const tilewright::detail::FusedPlan& settled, const Tiling& tiling,
                    Index sharers, bool invariant) const {
    // A tile, its copy, and a block's queries and sums share L2. A narrow register tile is slow
    // enough to be fed from beyond L2, and gains more from larger blocks, which copy tiles less
    // often.
    const Index room = machine_.caches.l2_share() * (machine_.has_wide_tile() ? 1 : 4);
    const Index fitting = room / (sizes_ * bytes_of<f32>);
    const Index strip_rows = round_up(24, machine_.matrix_unit_rows);
    Blocking size{
        .rows = std::clamp<Index>(round_down(fitting * 2 / 5, strip_rows), 6 * strip_rows, 768),
        .keys = settled.depth.value_or(std::clamp<Index>(round_down(fitting / 4, 64), 64, 256)),
        .strip_rows = strip_rows,
        .batch_invariant = invariant};

    const Index tallest = tiling.rows.size;
    size.rows = std::min(settled.rows.value_or(rows_for(size, tallest, settled.workers)), tallest);
    if (const Index group = std::max<Index>(call_.group(), 1); call_.selection) {
      size.rows = std::min(group * call_.selection->alike_queries(768 / group), tallest);
    } else if (!settled.depth &&
               tallest <= block::detail::most_streaming_rows(machine_.tile_rows)) {
      // Keys are read in place, so no copy has to fit in the cache. But a row's bits depend on the
      // tile's size, so batch-invariant mode keeps the usual one.
      const Index packed_keys = std::exchange(size.keys, 512);
      if (sharers > 0) group_heads(size, sharers);
      if (invariant) size.keys = packed_keys;
    }
    size.keys = std::min(size.keys, round_up(tiling.depth.size, tile::panel_width));
    size.strip_rows = std::min(size.strip_rows, size.rows);
    return size;
  }

  /// Puts neighbouring key heads in one block, where they take turns at short tiles. One head's
  /// keys may be short pieces far apart, which memory delivers at as little as half speed, and its
  /// neighbours' keys fill the gaps. Enough tiles are left for every worker.
  void group_heads(Blocking& size, Index workers) const {
    // More heads gain nothing. A shorter tile has too few runs to be prefetched side by side.
    constexpr Index most_heads = 8;
    constexpr Index shortest = 256;
    const ArrayLayout& keys = call_.keys.values.layout();
    const Index bytes = element_bytes(call_.keys.values.dtype());
    if (keys.stride(2) <= 0 || keys.stride(2) > (8 << 10) / bytes) return;
    const Index most =
        std::min({call_.key_heads(), most_heads, tiles_seen(shortest) / (2 * workers)});
    if (most < 2) return;
    size.heads = even_piece(call_.key_heads(), most, 1);
    const Index fitting = (128 << 10) / (size.heads * std::max<Index>(keys.extent(0) * bytes, 1));
    size.keys = std::clamp(round_down(fitting, shortest), shortest, size.keys);
  }

  /// How many tiles of `size` keys the sequences' first queries see, over all key heads.
  Index tiles_seen(Index size) const {
    Index tiles = 0;
    for (Index number = 0; number < std::ssize(call_.sequences); ++number) {
      if (call_.rows_of(number) > 0)
        tiles += ceil_div(call_.row(number, 0, 0, scorer_).keys.size, size);
    }
    return tiles * call_.key_heads();
  }

  /// Returns the rows of a block: fewer than would fit, if the workers would have too few blocks.
  Index rows_for(const Blocking& size, Index tallest, Index workers) const {
    Index all = 0;
    for (const Sequence& sequence : call_.sequences) all += sequence.queries.size * call_.heads();
    const Index most =
        std::clamp(all / (2 * workers), std::min(size.rows, 4 * size.strip_rows), size.rows);
    return even_piece(tallest, most, size.strip_rows);
  }

  Range rows_of(const schedule::WorkItem& item, const Tiling& tiling) const {
    return intersection(tiling.rows.range({item.row, 1}), {0, call_.rows_of(item.batch)});
  }

  /// Lists the blocks. Each spans the tiles of keys that its first and last rows see.
  std::vector<schedule::RaggedBlock> blocks(const Tiling& tiling, bool invariant) const {
    // In batch-invariant mode each segment of a split block needs a slot, so it must be short.
    constexpr Index most_segmented_rows = 32;
    std::vector<schedule::RaggedBlock> all;
    if (call_.out.layout().empty() && (!call_.lse || call_.lse->layout().empty())) return all;
    const schedule::Grid grid = tiling.grid(1);
    const Index tile_keys = tiling.depth.block;
    for (schedule::WorkItem item; item.batch < grid.batches; ++item.batch) {
      for (item.column = 0; item.column < grid.columns; ++item.column) {
        const Range heads = tiling.columns.range({item.column, 1});
        for (item.row = 0; rows_of(item, tiling).size > 0; ++item.row) {
          const Range rows = rows_of(item, tiling);
          const Range keys = hull(call_.row(item.batch, heads.begin, rows.begin, scorer_).keys,
                                  call_.row(item.batch, heads.begin, rows.end() - 1, scorer_).keys);
          const Index first = keys.size > 0 ? keys.begin / tile_keys : 0;
          const Index steps = keys.size > 0 ? ceil_div(keys.end(), tile_keys) - first : 1;
          item.k_steps = {first, steps};
          const double step =
              key_cycles(rows.size, heads.size * ceil_div(most_kept(keys.size) + 1, steps));
          const bool has_segments = rows.size <= most_segmented_rows && !call_.selection;
          all.push_back({item, static_cast<Index>(step) + 1, !invariant || has_segments});
        }
      }
    }
    return all;
  }

  const Call& call_;
  const Scorer& scorer_;
  const block::Machine& machine_;
  Index sizes_;  ///< The sizes of a key and a value, added together.
};

}  // namespace tilewright::attention::detail
