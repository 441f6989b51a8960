#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <climits>
#include <string_view>

#include "tilewright/core/index.hpp"

namespace tilewright::comm::detail {

/// A rank's state in its team. `expected` means that it has not joined yet, or is on another host
/// and has not left.
enum class Presence : std::uint32_t { expected, joined, left, failed };

/// A string that can live in shared memory. Longer text is truncated.
template <std::size_t Capacity>
class FixedText {
 public:
  void assign(std::string_view text) { size_ = text.copy(chars_.data(), Capacity); }
  std::string_view view() const { return {chars_.data(), std::min(size_, Capacity)}; }

 private:
  std::size_t size_;
  std::array<char, Capacity> chars_;
};

/// What one rank knows about a peer. It lives in that rank's Mailbox and starts as zeros. A peer on
/// the same host writes it directly, and for any other peer the Transport does.
struct alignas(cache_line_bytes) PeerState {
  static constexpr int flag_count = 16;

  std::array<std::atomic<Index>, flag_count> flags;
  std::atomic<Presence> presence;
  std::atomic<bool> is_in_call;  ///< This is kept only in a rank's entry for itself.
  pid_t process;                 ///< This is written before `presence` becomes `joined`.
  FixedText<488> reason;         ///< This is written before `presence` becomes `failed`.
};

static_assert(std::atomic<Index>::is_always_lock_free, "Flags are shared between processes.");

/// Lets a rank's threads sleep until one of its flags changes.
class alignas(cache_line_bytes) Doorbell {
 public:
  /// Wakes the sleepers. Call it after changing a flag with a sequentially consistent store.
  void ring() {
    if (sleepers_ == 0) return;
    ++rings_;
    syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  /// Sleeps until the next ring or for `longest`, which must be under a second. `ready` is tested
  /// after the thread has registered as a sleeper, so no ring is missed.
  template <class Ready>
  void sleep_unless(const Ready& ready, std::chrono::nanoseconds longest) {
    ++sleepers_;
    const std::uint32_t seen = rings_;
    const timespec limit{0, longest.count()};
    if (!ready()) syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, &limit, nullptr, 0);
    --sleepers_;
  }

 private:
  std::atomic<std::uint32_t> rings_;
  std::atomic<std::uint32_t> sleepers_;
};

/// One rank's part of a Segment: its doorbell, a PeerState for each rank, and its symmetric memory.
class Mailbox {
 public:
  /// A rank on another host has an unmapped mailbox.
  Mailbox() = default;
  Mailbox(std::byte* part, int ranks) : part_(part), ranks_(ranks) {}

  static Index bytes(int ranks, Index symmetric_bytes) {
    return head_bytes(ranks) + round_up(symmetric_bytes, page_bytes);
  }

  bool is_mapped() const { return part_ != nullptr; }
  Doorbell& doorbell() const { return *reinterpret_cast<Doorbell*>(part_); }
  PeerState& of(int peer) const { return reinterpret_cast<PeerState*>(&doorbell() + 1)[peer]; }
  std::byte* memory() const { return is_mapped() ? part_ + head_bytes(ranks_) : nullptr; }

 private:
  static constexpr Index page_bytes = 4096;

  static Index head_bytes(int ranks) {
    return round_up(bytes_of<Doorbell> + ranks * bytes_of<PeerState>, page_bytes);
  }

  std::byte* part_ = nullptr;
  int ranks_ = 0;
};

}  // namespace tilewright::comm::detail
