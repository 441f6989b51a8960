#pragma once

#include "tilewright/device/launch.hpp"

namespace tilewright::recurrent::detail {

/// Where each sequence's tokens are. Either every entry of the batch is one sequence, or there is
/// one entry, which `cu_seqlens` divides.
struct Sequences {
  Index batch;
  Index tokens;
  std::optional<std::span<const Index>> cu_seqlens;
  std::optional<std::span<const Index>> state_indices;

  Index count() const {
    return cu_seqlens ? std::max<Index>(std::ssize(*cu_seqlens) - 1, 0) : batch;
  }
  Index entry(Index sequence) const { return cu_seqlens ? 0 : sequence; }

  /// Returns a sequence's tokens. The lengths may change between the replays of a graph, so a
  /// worker that is only being asked gets the most that one step can have.
  Range tokens_of(Index sequence, const auto& worker, Index step) const {
    if (!worker.is_running()) return {0, std::min(tokens, step)};
    if (!cu_seqlens) return {0, tokens};
    const Index begin = tilewright::detail::nth(*cu_seqlens, sequence);
    return {begin, tilewright::detail::nth(*cu_seqlens, sequence + 1) - begin};
  }

  /// Returns which of the given states a sequence begins with.
  Index first_state(Index sequence, const auto& worker) const {
    if (!state_indices) return sequence;
    return worker.is_running() ? tilewright::detail::nth(*state_indices, sequence) : 0;
  }

  Status check_lengths() const {
    if (!cu_seqlens) return {};
    if (batch != 1) {
      return invalid_value("cu_seqlens is given with a batch of ", batch,
                           "; the sequences must lie end to end in a batch of 1");
    }
    if (cu_seqlens->empty() || cu_seqlens->front() != 0 || cu_seqlens->back() != tokens)
      return invalid_value("cu_seqlens must begin with 0, and end with the ", tokens, " tokens");
    return tilewright::detail::check_rising("cu_seqlens", *cu_seqlens, tokens, "number of tokens");
  }
};

}  // namespace tilewright::recurrent::detail
