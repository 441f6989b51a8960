#pragma once

#include <array>
#include <chrono>
#include <string_view>
#include <utility>
#include <vector>

#include "tilewright/core/index.hpp"

namespace tilewright::detail {

enum class Phase : std::uint8_t { wait, pack, multiply, epilogue, reduce, send, receive, transfer };

constexpr std::string_view phase_name(Phase phase) {
  return std::array{"wait", "pack", "multiply", "epilogue", "reduce", "send", "receive", "transfer"}
      [static_cast<std::size_t>(phase)];
}

/// What one worker did during one call. It begins by waiting.
class alignas(cache_line_bytes) Timeline {
 public:
  /// Returns the steady clock's time in nanoseconds.
  static Index now() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  [[gnu::noinline]] void enter(Phase phase) {
    if (std::exchange(phase_, phase) != phase) changes_.emplace_back(now(), phase);
  }

  /// Products with pages count their operations as they run, because a mask may skip some.
  void count(Index operations) { operations_ += operations; }
  Index operations() const { return operations_; }

  template <class Function>
  void for_each_span(Index begin, Index end, const Function& function) const {
    Phase phase = Phase::wait;
    for (const auto& [time, next] : changes_) {
      function(std::exchange(phase, next), std::exchange(begin, time), time);
    }
    function(phase, begin, end);
  }

 private:
  Phase phase_ = Phase::wait;
  Index operations_ = 0;
  std::vector<std::pair<Index, Phase>> changes_;
};

/// A worker's Timeline, if the call is traced. If not, it costs one predictable branch.
struct Tracer {
  Timeline* timeline = nullptr;

  void enter(Phase phase) const {
    if (timeline != nullptr) [[unlikely]]
      timeline->enter(phase);
  }

  void count(Index operations) const {
    if (timeline != nullptr) [[unlikely]]
      timeline->count(operations);
  }
};

}  // namespace tilewright::detail
