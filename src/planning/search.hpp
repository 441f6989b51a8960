#pragma once

#include <chrono>

#include "tilewright/ops/tuning.hpp"

namespace tilewright::ops::detail {

/// Returns the mean time of a call, over enough calls to be measurable.
Result<double> seconds_of(FunctionRef<Status()> call);

/// A hill climb from the planner's choice. Each challenger is timed alternately with the leader, so
/// that changes in the machine's speed affect both.
class Search {
 public:
  using Timer = FunctionRef<Result<double>(const Choice&)>;

  /// A choice to time, and the full choice that it resolves to. Equal ones are timed only once.
  struct Entry {
    Choice choice;
    Choice settled;
  };

  /// Everything is borrowed.
  Search(const TuneOptions& options, Timer timer, const Entry& start)
      : options_(options),
        timer_(timer),
        start_(start.choice),
        leader_(start),
        tried_{start.settled} {}

  const Entry& leader() const { return leader_; }
  bool is_over() const { return spent() >= 1; }

  /// Times `entry`, and makes it the leader if it is faster.
  Status challenge(const Entry& entry);

  /// Calls `round`, which challenges the leader, until the leader stays the same. It returns `row`
  /// with the winner if that also beats the start in a final timing, and otherwise with the start.
  Result<Tuned> climb(FunctionRef<Status()> round, Tuning::Row row);

 private:
  using Clock = std::chrono::steady_clock;

  struct Duel {
    double ratio;  ///< The challenger's time divided by the holder's.
    double holder_seconds;
  };

  Result<Duel> duel(const Choice& challenger, const Choice& holder, int rounds, bool may_give_up);
  Result<double> seconds(const Choice& choice);

  double spent() const {
    return std::chrono::duration<double>(Clock::now() - began_).count() / options_.seconds;
  }

  const TuneOptions& options_;
  Timer timer_;
  Choice start_;
  Entry leader_;
  std::vector<Choice> tried_;
  Clock::time_point began_ = Clock::now();
};

/// Doubles or halves `size`, and rounds it up to a multiple of `granule`.
constexpr Index moved(Index size, bool up, Index granule) {
  return round_up(up ? 2 * size : ceil_div(size, 2), granule);
}

}  // namespace tilewright::ops::detail
