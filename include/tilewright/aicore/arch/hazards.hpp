#pragma once

#include "tilewright/aicore/arch/access_log.hpp"

// This file finds accesses that no chain of flags orders. It uses vector clocks and not times, so a
// race is found even if the modelled run happens to be in the right order.

namespace tilewright::aicore::detail {

/// A vector clock, which says what a pipe knows to have finished. For each pipe of its own group,
/// that is the instructions before a position. For other groups, it is whatever preceded the last
/// barrier that it has seen.
struct Clock {
  std::array<std::uint32_t, pipes_in_a_group> done{};
  std::uint32_t barrier = 0;  ///< Barriers are numbered from 1, as they are passed.

  void join(const Clock& other) {
    for (std::size_t i = 0; i < done.size(); ++i) done[i] = std::max(done[i], other.done[i]);
    barrier = std::max(barrier, other.barrier);
  }

  bool knows(const Event& event) const {
    return nth(done, pipe_index(event.port)) > event.position;
  }
};

/// Finds races, and reads of scratchpad memory that was never written.
class Hazards {
 public:
  explicit Hazards(const Listing& listing)
      : listing_(listing),
        log_(listing, {0, std::ssize(listing.cores)}),
        barriers_(1, std::vector<Clock>(static_cast<std::size_t>(listing.groups()))) {}

  /// Returns the first race, or else the first read of unwritten memory.
  const Status& status() const { return race_.ok() ? unwritten_ : race_; }

  /// Returns what those who have passed a barrier know of each group.
  const std::vector<Clock>& known_after(std::uint32_t barrier) const { return barriers_[barrier]; }

  /// Records a barrier after which `groups` is known, and returns its number.
  std::uint32_t pass_barrier(std::vector<Clock> groups) {
    barriers_.push_back(std::move(groups));
    return static_cast<std::uint32_t>(barriers_.size() - 1);
  }

  /// Checks one operation's accesses. Operations must be passed in an order that the flags allow.
  void check(const RecordedOperation& operation, const Event& event, const Clock& clock) {
    if (!race_.ok()) return;
    for (std::uint32_t i = 0; i < operation.locals; ++i) {
      const LocalAccess& access = listing_.local_accesses[operation.first_local + i];
      const auto where = [&](Range bytes) {
        return std::string(name_of(access.memory)) + " of " + listing_.names.core(access.core) +
               ", bytes " + text_of(bytes);
      };
      const std::optional<Use> blind =
          log_.add(access, operation.name, event, [&](const Use& use, const Use& earlier) {
            if (races(earlier.event, event, clock))
              report_race(where(intersection(use.bytes, earlier.bytes)), use, earlier);
          });
      if (blind && unwritten_.ok())
        unwritten_ =
            invalid_value("nothing has written ", where(blind->bytes), ", when ", text_of(*blind));
    }
    if (operation.global < 0) return;
    const GlobalAccess& access = nth(listing_.global_accesses, operation.global);
    log_.add(access, operation.name, event, [&](const Use& use, const Use& earlier) {
      if (!races(earlier.event, event, clock)) return;
      const RecordedArray& array = nth(listing_.arrays, access.array);
      report_race("GM" + listing_.names.of_card(array.card) + ", " + array.name + ", rows " +
                      text_of(intersection(use.rows, earlier.rows)) + " and columns " +
                      text_of(intersection(use.columns, earlier.columns)),
                  use, earlier);
    });
  }

 private:
  /// Returns whether this is the first race: no flag or barrier orders `earlier` before `event`,
  /// whose clock is `clock`.
  bool races(const Event& earlier, const Event& event, const Clock& clock) const {
    const int group = earlier.port.cube();
    if (group == event.port.cube() && clock.knows(earlier)) return false;
    return !nth(known_after(clock.barrier), group).knows(earlier) && race_.ok();
  }

  static std::string text_of(Range range) {
    return std::to_string(range.begin) + " to " + std::to_string(range.end() - 1);
  }

  std::string text_of(const Use& use) const {
    return std::string(use.operation) +
           (use.kind == AccessKind::reads ? " reads on " : " writes on ") +
           listing_.names.port(use.event.port) + " (instruction " +
           std::to_string(use.event.position) + ")";
  }

  void report_race(const std::string& where, const Use& use, const Use& conflict) {
    const auto [first, second] = std::ranges::minmax(conflict, use, {}, [](const Use& one) {
      return std::pair(one.event.port.core, one.event.position);
    });
    race_ = invalid_value("race in ", where, ": ", text_of(first), ", ", text_of(second),
                          ", and no flag orders them");
  }

  const Listing& listing_;
  AccessLog log_;
  std::vector<std::vector<Clock>> barriers_;
  Status race_;
  Status unwritten_;
};

}  // namespace tilewright::aicore::detail
