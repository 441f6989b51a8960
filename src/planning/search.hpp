#pragma once

#include <chrono>

#include "tilewright/ops/tuning.hpp"

namespace tilewright::ops::detail {

/// The mean time of a call, over enough of them to be measurable.
Result<double> seconds_of(FunctionRef<Status()> call);

/// A hill climb from the planner's choice. Each challenger alternates with the leader, so that a
/// machine's changing speed falls on both.
class Search {
 public:
  using Timer = FunctionRef<Result<double>(const Choice&)>;

  /// A choice to time, and all that it then settles on. Two that settle alike are timed once.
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

  /// Makes it the leader if it is faster.
  Status challenge(const Entry& entry);

  /// Calls `round`, which challenges the leader, until that changes nothing. It gives the row with
  /// the winner, if that also beats the start in a last, separate race; or else with the start.
  Result<Tuned> climb(FunctionRef<Status()> round, Tuning::Row row);

 private:
  using Clock = std::chrono::steady_clock;

  struct Duel {
    double ratio;  ///< Of the challenger's time to the holder's.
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

/// Double or half, in multiples of `granule`.
constexpr Index moved(Index size, bool up, Index granule) {
  return round_up(up ? 2 * size : ceil_div(size, 2), granule);
}

}  // namespace tilewright::ops::detail
