#pragma once

#include <deque>
#include <optional>

#include "tilewright/aicore/arch/hazards.hpp"

namespace tilewright::aicore::detail {

/// What setting a flag passes to the wait that consumes it. Times are in cycles.
struct Signal {
  double time;
  double operation_began;  ///< The setter's last operation began then. A unit wait may overlap it.
  Clock clock;
};

/// The state of every flag while a program runs.
class Flags {
 public:
  explicit Flags(const Listing& listing) : listing_(listing), states_(listing.flags.size()) {}

  /// Sets a flag. Once the flag's depth is used up, a set overflows unless it is ordered after the
  /// wait that makes room for it.
  void set(std::uint32_t number, const Signal& signal, std::uint32_t position) {
    const Flag& flag = listing_.flags[number];
    State& state = states_[number];
    state.signals.push_back(signal);
    if (++state.sets <= flag.depth()) return;
    if (!state.waits.empty() && signal.clock.knows({flag.to, state.waits.front()})) {
      state.waits.pop_front();
    } else if (overflow_.ok()) {
      overflow_ = invalid_value(
          "overflow: instruction ", position, " sets ", listing_.names.flag(flag), " while it may ",
          flag.depth() == 1 ? "still be set"
                            : "hold " + std::to_string(flag.depth()) + " sets already");
    }
  }

  /// Consumes the oldest set, or returns nothing if the flag is not set.
  std::optional<Signal> consume(std::uint32_t number, std::uint32_t position) {
    State& state = states_[number];
    if (state.signals.empty()) return std::nullopt;
    const Signal signal = state.signals.front();
    state.signals.pop_front();
    state.waits.push_back(position);
    return signal;
  }

  /// Returns the first overflow that was found.
  const Status& overflow() const { return overflow_; }

  /// Fails if a flag is still set, because that would let a wait in the next kernel pass too early.
  Status left_set() const {
    for (std::size_t i = 0; i < states_.size(); ++i) {
      if (states_[i].signals.empty()) continue;
      return invalid_value("left set: ", listing_.names.flag(listing_.flags[i]), " has ",
                           states_[i].signals.size(), " set(s) that no wait consumes");
    }
    return {};
  }

 private:
  struct State {
    std::deque<Signal> signals;
    std::deque<std::uint32_t> waits;  // No set has reused the room that these waits made.
    Index sets = 0;
  };

  const Listing& listing_;
  std::vector<State> states_;
  Status overflow_;
};

}  // namespace tilewright::aicore::detail
