#pragma once

#include <chrono>
#include <functional>
#include <span>
#include <string>

#include "tilewright/core/status.hpp"

namespace tilewright::comm {

/// The limits on each wait for another rank.
struct WaitLimits {
  std::chrono::duration<double> timeout{60};

  /// A waiting thread calls this periodically. If it returns true, the team fails.
  std::function<bool()> interrupted{};
};

namespace detail {

/// Formats the time-out without trailing zeros.
inline std::string seconds_of(const WaitLimits& wait_limits) {
  std::string text = std::to_string(wait_limits.timeout.count());
  text.erase(text.find_last_not_of('0') + 1);
  if (text.ends_with('.')) text.pop_back();
  return text;
}

inline Status check_timeout(const WaitLimits& wait_limits) {
  if (wait_limits.timeout.count() > 0 && wait_limits.timeout.count() <= 1e9) return {};
  return invalid_value("timeout is ", seconds_of(wait_limits),
                       "; it must be above 0, and at most 10^9 seconds");
}

/// Returns text such as " within 1.5 s", for an error message.
inline std::string within(const WaitLimits& wait_limits) {
  return " within " + seconds_of(wait_limits) + " s";
}

/// Times one wait, which starts when this object is constructed.
class Wait {
  using Clock = std::chrono::steady_clock;

 public:
  explicit Wait(const WaitLimits& wait_limits) : wait_limits_(wait_limits) {}

  Clock::duration elapsed() const { return Clock::now() - start_; }
  bool is_over() const { return elapsed() > wait_limits_.timeout; }

  Status check_interrupt() const {
    if (wait_limits_.interrupted && wait_limits_.interrupted())
      return comm_error("it was interrupted");
    return {};
  }

 private:
  const WaitLimits& wait_limits_;
  Clock::time_point start_ = Clock::now();
};

/// Returns text such as "rank 1" or "ranks 1, 2 and 5".
inline std::string name_ranks(std::span<const int> ranks) {
  constexpr std::size_t most = 16;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t i = 0; i < std::min(ranks.size(), most); ++i)
    text += (i == 0 ? "" : i + 1 == ranks.size() ? " and " : ", ") + std::to_string(ranks[i]);
  if (ranks.size() > most) text += " and " + std::to_string(ranks.size() - most) + " more";
  return text;
}

}  // namespace detail
}  // namespace tilewright::comm
