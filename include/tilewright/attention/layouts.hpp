#pragma once

#include <vector>

#include "tilewright/attention/sequence.hpp"
#include "tilewright/device/graph/node.hpp"

// How a batch's sequences lie in attention's arrays. A layout has
// - `tokens_first`, if the arrays end in [tokens, heads, size], and not [heads, tokens, size];
// - `sequences(query, key, out)`, which checks those arrays' layouts and gives each Sequence;
// - `indices()`, if it has lists that may change from one replay of a graph to the next.

namespace tilewright::attention {

using Sequences = Result<std::vector<Sequence>>;

namespace detail {

using tilewright::detail::check_rank;

inline Status check_starts(std::string_view name, std::span<const Index> starts, Index tokens) {
  if (starts.empty() || starts[0] != 0)
    return invalid_value(name, " must begin with 0, and then give each sequence's end");
  return tilewright::detail::check_rising(name, starts, tokens, "number of tokens");
}

/// Returns the sequences with their queries, but no keys yet. Any rows past the last sequence form
/// an extra one, so that their output is written too.
inline Sequences packed_queries(std::string_view name, std::span<const Index> starts,
                                const ArrayLayout& query) {
  TILEWRIGHT_TRY(check_rank("query", query, 3, "[tokens, heads, size]"));
  TILEWRIGHT_TRY(check_starts(name, starts, query.extent(2)));
  std::vector<Sequence> sequences(starts.size());
  for (std::size_t i = 0; i < starts.size(); ++i) {
    const Index end = i + 1 < starts.size() ? starts[i + 1] : query.extent(2);
    sequences[i].queries = {starts[i], end - starts[i]};
  }
  return sequences;
}

}  // namespace detail

/// [..., heads, tokens, size]. The leading axes broadcast to the output's.
struct Dense {
  static constexpr bool tokens_first = false;

  static Sequences sequences(const ArrayLayout& query, const ArrayLayout& key,
                             const ArrayLayout& out) {
    using tilewright::detail::broadcasts;
    if (!broadcasts(query, out, 3) || !broadcasts(key, out, 3)) {
      return invalid_value("query has shape ", query.shape_text(), " and key has shape ",
                           key.shape_text(), "; their batch axes must broadcast to out's, ",
                           out.shape_text());
    }
    if (out.without_axis(0).empty()) return std::vector<Sequence>();
    ArrayLayout batch = out;
    batch.set(2, 1, 0);
    std::vector<Sequence> all(static_cast<std::size_t>(batch.batch_count()));
    for (Index number = 0; Sequence & sequence : all)
      sequence = {batch.batch_index(number++), {0, query.extent(1)}, {0, key.extent(1)}};
    return all;
  }
};

/// [tokens, heads, size], with the sequences end to end. Both lists begin with 0.
struct Varlen {
  static constexpr bool tokens_first = true;

  std::span<const Index> cu_seqlens_q;
  std::span<const Index> cu_seqlens_k;

  GraphArrays indices() const { return GraphArrays().read(cu_seqlens_q, cu_seqlens_k); }

  Sequences sequences(const ArrayLayout& query, const ArrayLayout& key,
                      const ArrayLayout& out) const {
    TILEWRIGHT_TRY(detail::check_rank("key", key, 3, "[tokens, heads, size]"));
    Sequences all = detail::packed_queries("cu_seqlens_q", cu_seqlens_q, query);
    TILEWRIGHT_TRY(all.status());
    TILEWRIGHT_TRY(detail::check_rank("out", out, 3, "[tokens, heads, size]"));
    TILEWRIGHT_TRY(detail::check_starts("cu_seqlens_k", cu_seqlens_k, key.extent(2)));
    if (cu_seqlens_k.size() != cu_seqlens_q.size()) {
      return invalid_value("cu_seqlens_k has ", cu_seqlens_k.size(), " elements; it must have ",
                           cu_seqlens_q.size(), ", as cu_seqlens_q does");
    }
    for (std::size_t i = 0; i + 1 < cu_seqlens_k.size(); ++i)
      (*all)[i].keys = {cu_seqlens_k[i], cu_seqlens_k[i + 1] - cu_seqlens_k[i]};
    return all;
  }
};

/// Queries as in Varlen, and keys and values in a pool of [blocks, block size, heads, size].
struct Paged {
  static constexpr bool tokens_first = true;

  /// A row for each sequence. What lies past its length is not read.
  Matrix<const Index> block_table;
  std::span<const Index> seq_lens;  ///< Each sequence's number of keys, with the new tokens'.
  std::span<const Index> query_start_loc;

  GraphArrays indices() const { return GraphArrays().read(block_table, seq_lens, query_start_loc); }

  Sequences sequences(const ArrayLayout& query, const ArrayLayout& key,
                      const ArrayLayout& out) const {
    TILEWRIGHT_TRY(detail::check_rank("key", key, 4, "[blocks, block_size, heads, size]"));
    Sequences all = detail::packed_queries("query_start_loc", query_start_loc, query);
    TILEWRIGHT_TRY(all.status());
    TILEWRIGHT_TRY(detail::check_rank("out", out, 3, "[tokens, heads, size]"));
    const Index count = std::ssize(query_start_loc) - 1;
    if (std::ssize(seq_lens) != count || block_table.rows() < count) {
      return invalid_value("seq_lens has ", seq_lens.size(), " elements and block_table has ",
                           block_table.rows(), " rows; each must have ", count,
                           ", one fewer than query_start_loc");
    }
    for (Index i = 0; i < count; ++i) {
      TILEWRIGHT_TRY(check_blocks(i, key.extent(3), key.extent(2)));
      Sequence& sequence = tilewright::detail::nth(*all, i);
      sequence.keys = {0, seq_lens.data()[i]};
      sequence.blocks = block_table.slice_rows({i, 1});
    }
    for (Sequence& sequence : *all) sequence.is_paged = true;
    return all;
  }

 private:
  Status check_blocks(Index sequence, Index blocks, Index block_size) const {
    const Index length = seq_lens.data()[sequence];
    const Index used = length > 0 && block_size > 0 ? (length - 1) / block_size + 1 : 0;
    if (length < 0 || used > block_table.columns() || (length > 0 && block_size == 0)) {
      return invalid_value("seq_lens[", sequence, "] is ", length,
                           "; it must be at least 0, and fit in the ", block_table.columns(),
                           " blocks of ", block_size, " in a row of block_table");
    }
    for (Index i = 0; i < used; ++i) {
      if (const Index block = block_table(sequence, i); block < 0 || block >= blocks) {
        return invalid_value("block_table[", sequence, ", ", i, "] is ", block,
                             "; it must be at least 0 and less than ", blocks,
                             ", the cache's blocks");
      }
    }
    return {};
  }
};

}  // namespace tilewright::attention
