#pragma once

#include "tilewright/attention/arguments.hpp"
#include "tilewright/device/call_facts.hpp"

namespace tilewright {
namespace detail {

/// Chooses attention's tiles from the caches, and deals its blocks out.
class AttentionPlanner {
 public:
  /// Everything is borrowed.
  AttentionPlanner(const kernel::detail::AttentionCall& call, const block::detail::Scorer& scorer,
                   const block::Machine& machine)
      : call_(call),
        scorer_(scorer),
        machine_(machine),
        sizes_(std::max<Index>(call.queries.columns() + call.out.columns(), 1)) {}

  Result<kernel::detail::AttentionRecipe> recipe(const FusedChoice& choice,
                                                 const Context& context) const {
    double cycles = 0;
    Index tallest = 1;
    Index longest = 1;
    for (const attention::Sequence& sequence : call_.sequences) {
      const Index rows = sequence.queries.size * call_.group();
      // Reading and finishing a row cost as much as a panel of keys.
      const Index keys = sequence.keys.size + tile::panel_width;
      if (rows > 0) cycles += real(call_.key_heads()) * real(keys) * real(key_cycles(rows));
      tallest = std::max(tallest, rows);
      longest = std::max(longest, sequence.keys.size);
    }
    const Result<int> workers = workers_for(choice, tile::panel_width, context, cycles);
    TILEWRIGHT_TRY(workers.status());
    const Result<bool> splits = may_split(choice, context);
    TILEWRIGHT_TRY(splits.status());

    kernel::detail::AttentionRecipe recipe;
    block::detail::AttentionBlocking& size = recipe.blocking = blocking(context);
    // Cuts between segments change no bit, so batch-invariant mode allows those.
    const bool cuts = *splits || choice.schedule == "auto";
    size.rows = choice.tile ? choice.tile->rows : rows_for(size, tallest, *workers);
    if (choice.tile) {
      size.keys = choice.tile->depth;
    } else if (tallest <= size.streamed_rows) {
      // No copy has to fit. But a row's bits depend on the size of its tiles.
      const Index staged_keys = std::exchange(size.keys, 512);
      if (cuts) group_heads(size, *workers);
      if (size.batch_invariant) size.keys = staged_keys;
    }
    size.rows = std::min(size.rows, tallest);
    size.keys = std::min(size.keys, round_up(longest, tile::panel_width));
    size.strip_rows = std::min(size.strip_rows, size.rows);

    constexpr Index cycles_worth_a_piece = 20000;
    recipe.schedule = {blocks(size), cuts ? *workers : 1, choice.workers ? 1 : cycles_worth_a_piece,
                       size.segment_tiles()};
    recipe.workers =
        static_cast<int>(std::min<Index>(*workers, std::ssize(recipe.schedule.items())));
    for (const schedule::WorkItem& item : recipe.schedule.items()) {
      if (item.slots.size > 0)
        recipe.slot_rows = std::max(recipe.slot_rows, size.heads * rows_of(item, size).size);
    }
    return recipe;
  }

 private:
  /// For a block of `rows`. Fetching a key costs as much as some more of them.
  Index key_cycles(Index rows) const { return ceil_div((rows + 12) * sizes_, 2 * machine_.lanes); }

  /// A tile, its copy, and a block's queries and sums share L2. A narrow register tile is slow
  /// enough to be fed from beyond it, and gains more from copying each tile less often.
  block::detail::AttentionBlocking blocking(const Context& context) const {
    const bool invariant = context.resolved_batch_invariant();
    const Index room = machine_.caches.l2_share() * (machine_.has_wide_tile() ? 1 : 4);
    const Index fitting = room / (sizes_ * bytes_of<f32>);
    const Index strip_rows =
        std::min(round_up(24, machine_.matrix_unit_rows), tile::detail::most_softmax_rows);
    return {.key_size = call_.queries.columns(),
            .value_size = call_.out.columns(),
            .rows = std::clamp<Index>(round_down(fitting * 2 / 5, strip_rows), 6 * strip_rows, 768),
            .keys = std::clamp<Index>(round_down(fitting / 4, 64), 64, 256),
            .strip_rows = strip_rows,
            .streamed_rows = 2 * machine_.tile_rows,
            .batch_invariant = invariant};
  }

  /// One head's keys may be short pieces far apart, which memory delivers at as little as half
  /// speed. Those of its neighbours lie between them, so neighbours then take turns at short tiles.
  /// Enough tiles are left for every worker.
  void group_heads(block::detail::AttentionBlocking& size, Index workers) const {
    constexpr Index long_piece_bytes = 8 << 10;
    const ArrayLayout& keys = call_.keys.values.layout();
    const Index bytes = element_bytes(call_.keys.values.dtype());
    const Index head_bytes = std::max<Index>(keys.extent(0) * bytes, 1);
    const auto group = [&](Index most_heads, Index shortest, Index least_tiles) {
      const Index most =
          std::min({call_.key_heads(), most_heads, tiles_seen(shortest) / least_tiles});
      if (most < 2) return;
      size.heads = even_piece(call_.key_heads(), most, 1);
      const Index fitting = (128 << 10) / (size.heads * head_bytes);
      size.keys = std::clamp(round_down(fitting, shortest), shortest, size.keys);
    };
    if (keys.stride(2) <= 0) return;
    if (keys.stride(0) == 1 && keys.stride(2) < keys.stride(1)) {
      group(long_piece_bytes / head_bytes, 64, workers);  // A piece is one key.
    } else if (keys.stride(2) <= long_piece_bytes / bytes) {
      // It is a page, or a whole short sequence. More heads or shorter tiles gain nothing.
      group(8, 256, 2 * workers);
    }
  }

  /// How many tiles of `size` keys the sequences' first queries see, over all key heads.
  Index tiles_seen(Index size) const {
    Index tiles = 0;
    for (Index number = 0; number < std::ssize(call_.sequences); ++number) {
      if (call_.sequences.data()[number].queries.size * call_.group() > 0)
        tiles += ceil_div(call_.row(number, 0, 0, scorer_).keys.size, size);
    }
    return tiles * call_.key_heads();
  }

  /// Fewer than fit, if there would be too few blocks to go round.
  Index rows_for(const block::detail::AttentionBlocking& size, Index tallest, Index workers) const {
    Index all = 0;
    for (const attention::Sequence& sequence : call_.sequences)
      all += sequence.queries.size * call_.heads();
    const Index most =
        std::clamp(all / (2 * workers), std::min(size.rows, 4 * size.strip_rows), size.rows);
    return even_piece(tallest, most, size.strip_rows);
  }

  Range rows_of(const schedule::WorkItem& item,
                const block::detail::AttentionBlocking& size) const {
    return Range{0, call_.sequences.data()[item.batch].queries.size * call_.group()}.part(
        item.row * size.rows, size.rows);
  }

  /// Each has the tiles that its first and last rows see.
  std::vector<schedule::detail::RaggedBlock> blocks(
      const block::detail::AttentionBlocking& size) const {
    std::vector<schedule::detail::RaggedBlock> all;
    if (call_.out.layout().empty() && (!call_.lse || call_.lse->layout().empty())) return all;
    for (schedule::WorkItem item; item.batch < std::ssize(call_.sequences); ++item.batch) {
      for (item.column = 0; item.column < call_.key_heads(); item.column += size.heads) {
        const Index heads = std::min(size.heads, call_.key_heads() - item.column);
        for (item.row = 0; rows_of(item, size).size > 0; ++item.row) {
          const Range rows = rows_of(item, size);
          const Range keys = hull(call_.row(item.batch, item.column, rows.begin, scorer_).keys,
                                  call_.row(item.batch, item.column, rows.end() - 1, scorer_).keys);
          const Index first = keys.size > 0 ? keys.begin / size.keys : 0;
          const Index steps = keys.size > 0 ? ceil_div(keys.end(), size.keys) - first : 1;
          item.k_steps = {first, steps};
          // Each segment would need a slot, which is too much memory for a tall block.
          const bool divisible =
              !size.batch_invariant || rows.size <= tile::detail::most_softmax_rows;
          all.push_back(
              {item, heads * ceil_div(keys.size + 1, steps) * key_cycles(rows.size), divisible});
        }
      }
    }
    return all;
  }

  const kernel::detail::AttentionCall& call_;
  const block::detail::Scorer& scorer_;
  const block::Machine& machine_;
  Index sizes_;
};

}  // namespace detail

/// How attention will run. It refers to no array, and serves every call with the same lengths,
/// heads and head sizes: so every layer of a step. It is right for any window, but balanced only
/// for its own.
class AttentionPlan {
 public:
  int workers() const { return recipe_.workers; }
  FusedChoice::Tile tile() const { return {recipe_.blocking.rows, recipe_.blocking.keys}; }

  /// How many key heads an item has, from its own on.
  Index item_heads() const { return recipe_.blocking.heads; }

  Index workspace_bytes() const {
    return kernel::detail::AttentionMemory(recipe_, nullptr).bytes();
  }

  /// In running order. An item's batch is a sequence, its column its first key head, and its row a
  /// tile of each head's queries, token by token. Its K steps are tiles of keys.
  std::span<const schedule::WorkItem> work() const { return recipe_.schedule.items(); }

 private:
  template <class Storage, class Variant, class TargetList>
  friend class Attention;

  AttentionPlan(kernel::detail::AttentionRecipe recipe, const kernel::detail::AttentionCall& call)
      : recipe_(std::move(recipe)), heads_(call.heads()), key_heads_(call.key_heads()) {
    lengths_.reserve(call.sequences.size());
    for (const attention::Sequence& sequence : call.sequences)
      lengths_.push_back(lengths_of(sequence));
  }

  static std::pair<Index, Index> lengths_of(const attention::Sequence& sequence) {
    return {sequence.queries.size, sequence.keys.size};
  }

  Status check_serves(const kernel::detail::AttentionCall& call, const Context& context) const {
    const block::detail::AttentionBlocking& size = recipe_.blocking;
    if (context.resolved_batch_invariant() != size.batch_invariant) {
      return invalid_value("the plan was made with batch-invariant mode ",
                           size.batch_invariant ? "on" : "off", "; it must be so now");
    }
    if (call.heads() != heads_ || call.key_heads() != key_heads_ ||
        call.queries.columns() != size.key_size || call.out.columns() != size.value_size) {
      return invalid_value("the plan is for ", heads_, " query heads and ", key_heads_,
                           " key heads, of sizes ", size.key_size, " and ", size.value_size,
                           "; the arrays must have those");
    }
    if (std::ranges::equal(call.sequences, lengths_, {}, lengths_of)) return {};
    return invalid_value(
        "the plan is for other sequences; each must have the numbers of queries and "
        "keys that it was made with");
  }

  kernel::detail::AttentionRecipe recipe_;
  Index heads_;
  Index key_heads_;
  std::vector<std::pair<Index, Index>> lengths_;
};

}  // namespace tilewright
