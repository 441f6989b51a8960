#pragma once

#include <map>

#include "tilewright/aicore/arch/listing.hpp"

// Finds accesses that no chain of flags orders. It follows what each pipe knows to be done, and not
// the times, so a race is found even if the modelled run happens to win it.

namespace tilewright::aicore::detail {

/// What a pipe knows to be done: for each track of its group, the instructions before a position;
/// and for other groups, whatever came before the barriers that it knows of.
struct Clock {
  std::array<std::uint32_t, tracks_in_a_group> done{};
  std::uint32_t barriers = 0;

  void join(const Clock& other) {
    for (std::size_t i = 0; i < done.size(); ++i) done[i] = std::max(done[i], other.done[i]);
    barriers = std::max(barriers, other.barriers);
  }

  bool knows(const Event& event) const { return nth(done, track_of(event.port)) > event.position; }
};

class Hazards {
 public:
  explicit Hazards(const Listing& listing)
      : listing_(listing), local_(listing.cores.size() * scratchpads.size()) {}

  /// The first race; or else the first read of what nothing has written; or nothing.
  const Status& status() const { return race_.ok() ? unwritten_ : race_; }

  /// `groups` has what each group knew when it arrived.
  void pass_barrier(std::vector<Clock> groups) { barriers_.push_back(std::move(groups)); }

  /// Operations must come in an order that the flags allow.
  void check(const RecordedOperation& operation, const Event& event, const Clock& clock) {
    if (!race_.ok()) return;
    for (std::uint32_t i = 0; i < operation.locals; ++i)
      check_local(listing_.local_accesses[operation.first_local + i], operation.name, event, clock);
    if (operation.global >= 0)
      check_global(nth(listing_.global_accesses, operation.global), operation.name, event, clock);
  }

 private:
  enum class Manner : std::uint8_t { reads, adds, writes };

  struct Use {
    Range rows;
    Range columns;
    Manner mode;
    const char* operation;
    Event event;

    // In a scratchpad, boxes can be compared only within one allocation. Otherwise the bytes
    // decide.
    Range bytes{};
    Index allocation = 0;

    bool is_beside(const Use& other) const {
      return allocation >= 0 && allocation == other.allocation;
    }

    bool meets(const Use& other) const {
      if (!is_beside(other)) return intersection(bytes, other.bytes).size > 0;
      return intersection(rows, other.rows).size > 0 &&
             intersection(columns, other.columns).size > 0;
    }

    bool covers(const Use& other) const {
      if (!is_beside(other))
        return allocation < 0 && intersection(bytes, other.bytes) == other.bytes;
      return intersection(rows, other.rows) == other.rows &&
             intersection(columns, other.columns) == other.columns;
    }
  };

  void check_local(const LocalAccess& access, const char* name, const Event& event,
                   const Clock& clock) {
    const Use use{access.rows.range(),
                  access.columns.range(),
                  access.writes ? Manner::writes : Manner::reads,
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
      return other.mode == Manner::writes && other.meets(use);
    };
    if (!access.writes && unwritten_.ok() && std::ranges::none_of(uses, fills))
      unwritten_ = invalid_value("nothing has written ", where(use.bytes), ", when ", text_of(use));
    if (const Use* rival = add(use, clock, uses))
      report(where(intersection(use.bytes, rival->bytes)), use, *rival);
  }

  /// Uses are kept by the patches of the matrix that they touch, so that each list is short.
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
                      access.adds     ? Manner::adds
                      : access.writes ? Manner::writes
                                      : Manner::reads,
                      name, event};
        if (const Use* rival =
                add(use, clock, global_[{access.array, access.matrix, row, column}])) {
          return report("GM, " + array.name + ", rows " +
                            text_of(intersection(use.rows, rival->rows)) + " and columns " +
                            text_of(intersection(use.columns, rival->columns)),
                        use, *rival);
        }
      }
    }
  }

  /// Gives an earlier use that races with this one. Otherwise this one takes the place of those
  /// with which nothing can race that does not also race with it.
  const Use* add(const Use& use, const Clock& clock, std::vector<Use>& uses) const {
    const auto rival = std::ranges::find_if(uses, [&](const Use& other) {
      return (use.mode == Manner::writes || use.mode != other.mode) && use.meets(other) &&
             !is_before(other.event, use.event, clock);
    });
    if (rival != uses.end()) return &*rival;
    std::erase_if(uses, [&](const Use& other) {
      return (use.mode == Manner::writes ||
              (use.mode == other.mode && other.event.port == use.event.port)) &&
             use.covers(other);
    });
    uses.push_back(use);
    return nullptr;
  }

  bool is_before(const Event& earlier, const Event& event, const Clock& clock) const {
    const int group = earlier.port.cube();
    if (group == event.port.cube() && clock.knows(earlier)) return true;
    return clock.barriers > 0 && nth(barriers_[clock.barriers - 1], group).knows(earlier);
  }

  static std::string text_of(Range range) {
    return std::to_string(range.begin) + " to " + std::to_string(range.end() - 1);
  }

  static std::string text_of(const Use& use) {
    return std::string(use.operation) + (use.mode == Manner::reads ? " reads on " : " writes on ") +
           port_name(use.event.port) + " (instruction " + std::to_string(use.event.position) + ")";
  }

  void report(const std::string& where, const Use& use, const Use& rival) {
    if (!race_.ok()) return;
    const auto [first, second] = std::ranges::minmax(rival, use, {}, [](const Use& one) {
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
