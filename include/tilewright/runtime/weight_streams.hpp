#pragma once

#include "tilewright/arch/cache_control.hpp"
#include "tilewright/arch/cpu_profiles.hpp"
#include "tilewright/core/compiler.hpp"
#include "tilewright/runtime/buffer.hpp"
#include "tilewright/runtime/timeline.hpp"

// Chooses how quantised weights are streamed on a CPU that has no row in the table of profiles.

namespace tilewright::detail {

/// Reads `words` as a multiply reads 4-bit weights: five lines of each stream in turn, with about
/// as many instructions for each line. Returns the time in nanoseconds.
inline Index time_streams(std::span<const Index> words, const arch::WeightStreams& streams) {
  constexpr Index line = cache_line_bytes / bytes_of<Index>;
  constexpr Index turn = 5 * line;
  // An odd number of turns keeps the streams in different cache sets.
  const Index length = ((std::ssize(words) / streams.count / turn - 1) | 1) * turn;
  const Index start = Timeline::now();
  for (Index first = 0; first < length; first += turn) {
    for (Index stream = 0; stream < streams.count; ++stream) {
      const volatile Index* const own = words.data() + stream * length + first;
      TILEWRIGHT_UNROLL
      for (Index i = 0; i < turn; i += line) {
        if (streams.prefetch_bytes > 0)
          __builtin_prefetch(const_cast<const Index*>(own) + i + streams.prefetch_bytes / 8);
        TILEWRIGHT_UNROLL
        for (Index word = 0; word < line; ++word) {
          const Index value = own[i + word];
          arch::keep_computed(value + first);
          arch::keep_computed(value ^ first);
        }
      }
    }
  }
  return Timeline::now() - start;
}

/// Returns the fastest of a few ways to stream, where `time` measures one. Each is given its best
/// of three tries, and must beat an earlier one by 4%, so that noise does not decide.
arch::WeightStreams fastest_streams(const auto& time) {
  constexpr auto candidates = std::to_array<arch::WeightStreams>(
      {{4, 1024}, {8, 512}, {2, 1024}, {2, 4096}, {1, 1024}, {4, 0}, {8, 0}});
  std::array<Index, candidates.size()> times{};
  for (int round = 0; round < 3; ++round) {
    for (std::size_t i = 0; i < candidates.size(); ++i) {
      const Index own = time(candidates[i]);
      times[i] = round == 0 ? own : std::min(times[i], own);
    }
  }
  std::size_t best = 0;
  for (std::size_t i = 1; i < candidates.size(); ++i) {
    if (real(times[i]) < 0.96 * real(times[best])) best = i;
  }
  return candidates[best];
}

/// Times the streams on 1 MiB from memory. It takes a few milliseconds.
[[gnu::cold]] inline arch::WeightStreams probe_streams() {
  const Result<Buffer> buffer = Buffer::allocate(huge_page_bytes, "the probe");
  if (!buffer.ok()) return {};
  const std::span words(reinterpret_cast<Index*>(buffer->data()), (1 << 20) / sizeof(Index));
  std::fill(words.begin(), words.end(), 1);  // Pages that were never written all share one.
  if (!arch::evict(words)) return {};
  return fastest_streams([&](const arch::WeightStreams& streams) {
    arch::evict(words);
    return time_streams(words, streams);
  });
}

/// This CPU's streams. Any probe runs once, when the first quantised weights are packed.
inline arch::WeightStreams weight_streams() {
  static const arch::WeightStreams chosen = [] {
    const std::optional<arch::WeightStreams> measured = arch::measured_streams(arch::this_cpu());
    return measured ? *measured : probe_streams();
  }();
  return chosen;
}

}  // namespace tilewright::detail
