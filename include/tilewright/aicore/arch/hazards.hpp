#pragma once

#include <map>

#include "tilewright/aicore/arch/listing.hpp"

// This file finds accesses that no chain of flags orders. It uses vector clocks and not times, so a
// race is found even if the modelled run happens to be in the right order.

namespace tilewright::aicore::detail {

/// A vector clock, which says what a pipe knows to have finished. For each pipe of its own group,
/// that is the instructions before a position. For other groups, it is whatever preceded the
/// barriers that it has seen.
struct Clock {
  std::array<std::uint32_t, pipes_in_a_group> done{};
  std::uint32_t barriers = 0;

  void join(const Clock& other) {
    for (std::size_t i = 0; i < done.size(); ++i) done[i] = std::max(done[i], other.done[i]);
    barriers = std::max(barriers, other.barriers);
  }

  bool knows(const Event& event) const {
    return nth(done, pipe_index(event.port)) > event.position;
  }
};

/// Finds races, and reads of scratchpad memory that was never written.
class Hazards {
 public:
  explicit Hazards(const Listing& listing)
      : listing_(listing), local_(listing.cores.size() * scratchpads.size()) {}

  /// Returns the first race, or else the first read of unwritten memory.
  const Status& status() const { return race_.ok() ? unwritten_ : race_; }

  /// Records a barrier. `groups` holds each group's clock on arrival.
  void pass_barrier(std::vector<Clock> groups) { barriers_.push_back(std::move(groups)); }

  /// Checks one operation's accesses. Operations must be passed in an order that the flags allow.
  void check(const RecordedOperation& operation, const Event& event, const Clock& clock) {
    if (!race_.ok()) return;
    for (std::uint32_t i = 0; i < operation.locals; ++i)
      check_local(listing_.local_accesses[operation.first_local + i], operation.name, event, clock);
    if (operation.global >= 0)
      check_global(nth(listing_.global_accesses, operation.global), operation.name, event, clock);
  }

 private:
  enum class AccessKind : std::uint8_t { reads, adds, writes };

  /// One operation's access to a rectangle of a matrix.
  struct Use {
    Range rows;
    Range columns;
    AccessKind kind;
    const char* operation;
    Event event;

    // Rows and columns are comparable only within one allocation. Other accesses to a scratchpad
    // are compared by their bytes.
    Range bytes{};
    Index allocation = 0;

    bool shares_allocation(const Use& other) const {
      return allocation >= 0 && allocation == other.allocation;
    }

    bool overlaps(const Use& other) const {
      if (!shares_allocation(other)) return intersection(bytes, other.bytes).size > 0;
      return intersection(rows, other.rows).size > 0 &&
             intersection(columns, other.columns).size > 0;
    }

    bool covers(const Use& other) const {
      if (!shares_allocation(other))
        return allocation < 0 && intersection(bytes, other.bytes) == other.bytes;
      return intersection(rows, other.rows) == other.rows &&
             intersection(columns, other.columns) == other.columns;
    }
  };

  void check_local(const LocalAccess& access, const char* name, const Event& event,
                   const Clock& clock) {
    const Use use{access.rows.range(),
                  access.columns.range(),
                  access.writes ? AccessKind::writes : AccessKind::reads,
                  name,
                  event,
                  access.bytes.range(),
                  access.allocation};
    auto& uses = local_[access.core * scratchpads.size() + static_cast<std::size_t>(access.memory)];
    const auto where = [&](Range bytes) {
      return std::string(name_of(access.memory)) + " of " + core_name(access.core) + ", bytes " +
             text_of(bytes);
    };
    const auto fills = [&](const Use& other) {
      return other.kind == AccessKind::writes && other.overlaps(use);
    };
    if (!access.writes && unwritten_.ok() && std::ranges::none_of(uses, fills))
      unwritten_ = invalid_value("nothing has written ", where(use.bytes), ", when ", text_of(use));
    if (const Use* conflict = add(use, clock, uses))
      report_race(where(intersection(use.bytes, conflict->bytes)), use, *conflict);
  }

  /// Accesses to GM are stored by square patches of the matrix, so that each list stays short.
  void check_global(const GlobalAccess& access, const char* name, const Event& event,
                    const Clock& clock) {
    constexpr Index side = 128;
    const RecordedArray& array = nth(listing_.arrays, access.array);
    if (!array.written) return;
    for (Index row = round_down(access.rows.begin, side); row < access.rows.end(); row += side) {
      for (Index column = round_down(access.columns.begin, side); column < access.columns.end();
           column += side) {
        const Use use{intersection(access.rows, {row, side}),
                      intersection(access.columns, {column, side}),
                      access.adds     ? AccessKind::adds
                      : access.writes ? AccessKind::writes
                                      : AccessKind::reads,
                      name, event};
        if (const Use* conflict =
                add(use, clock, global_[{access.array, access.matrix, row, column}])) {
          return report_race("GM, " + array.name + ", rows " +
                                 text_of(intersection(use.rows, conflict->rows)) + " and columns " +
                                 text_of(intersection(use.columns, conflict->columns)),
                             use, *conflict);
        }
      }
    }
  }

  /// Returns an earlier access that races with `use`. If there is none, it adds `use` to the list,
  /// and drops the accesses that are now redundant because whatever races with them also races with
  /// it.
  const Use* add(const Use& use, const Clock& clock, std::vector<Use>& uses) const {
    const auto conflict = std::ranges::find_if(uses, [&](const Use& other) {
      return (use.kind == AccessKind::writes || use.kind != other.kind) && use.overlaps(other) &&
             !happens_before(other.event, use.event, clock);
    });
    if (conflict != uses.end()) return &*conflict;
    std::erase_if(uses, [&](const Use& other) {
      return (use.kind == AccessKind::writes ||
              (use.kind == other.kind && other.event.port == use.event.port)) &&
             use.covers(other);
    });
    uses.push_back(use);
    return nullptr;
  }

  /// Returns whether flags or barriers order `earlier` before `event`, whose clock is `clock`.
  bool happens_before(const Event& earlier, const Event& event, const Clock& clock) const {
    const int group = earlier.port.cube();
    if (group == event.port.cube() && clock.knows(earlier)) return true;
    return clock.barriers > 0 && nth(barriers_[clock.barriers - 1], group).knows(earlier);
  }

  static std::string text_of(Range range) {
    return std::to_string(range.begin) + " to " + std::to_string(range.end() - 1);
  }

  static std::string text_of(const Use& use) {
    return std::string(use.operation) +
           (use.kind == AccessKind::reads ? " reads on " : " writes on ") +
           port_name(use.event.port) + " (instruction " + std::to_string(use.event.position) + ")";
  }

  void report_race(const std::string& where, const Use& use, const Use& conflict) {
    if (!race_.ok()) return;
    const auto [first, second] = std::ranges::minmax(conflict, use, {}, [](const Use& one) {
      return std::pair(one.event.port.core, one.event.position);
    });
    race_ = invalid_value("race in ", where, ": ", text_of(first), ", ", text_of(second),
                          ", and no flag orders them");
  }

  const Listing& listing_;
  std::vector<std::vector<Use>> local_;
  std::map<std::array<Index, 4>, std::vector<Use>> global_;
  std::vector<std::vector<Clock>> barriers_;
  Status race_;
  Status unwritten_;
};

}  // namespace tilewright::aicore::detail
