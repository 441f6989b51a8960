#pragma once

#include <map>
#include <unordered_map>

#include "tilewright/aicore/arch/listing.hpp"

namespace tilewright::aicore::detail {

enum class AccessKind : std::uint8_t { reads, adds, writes };

/// One operation's access to a rectangle of a matrix.
struct Use {
  Range rows;
  Range columns;
  AccessKind kind;
  const char* operation;
  Event event;

  // Rows and columns are comparable only within one allocation. Other accesses to a scratchpad are
  // compared by their bytes.
  Range bytes{};
  Index allocation = 0;

  bool shares_allocation(const Use& other) const {
    return allocation >= 0 && allocation == other.allocation;
  }

  bool overlaps(const Use& other) const {
    if (!shares_allocation(other)) return intersection(bytes, other.bytes).size > 0;
    return intersection(rows, other.rows).size > 0 && intersection(columns, other.columns).size > 0;
  }

  bool covers(const Use& other) const {
    if (!shares_allocation(other))
      return allocation < 0 && intersection(bytes, other.bytes) == other.bytes;
    return intersection(rows, other.rows) == other.rows &&
           intersection(columns, other.columns) == other.columns;
  }
};

/// Remembers accesses, to tell each new one which earlier ones it must come after. Its functions
/// call `conflict(use, earlier)` for each of those.
class AccessLog {
 public:
  /// It is only for the cores in `cores`.
  AccessLog(const Listing& listing, Range cores)
      : listing_(listing),
        first_core_(cores.begin),
        pads_(static_cast<std::size_t>(cores.size) * scratchpads.size()) {}

  /// Returns the access's Use if it reads what nothing has written.
  std::optional<Use> add(const LocalAccess& access, const char* name, const Event& event,
                         const auto& conflict) {
    const Use use{access.rows.range(),
                  access.columns.range(),
                  access.writes ? AccessKind::writes : AccessKind::reads,
                  name,
                  event,
                  access.bytes.range(),
                  access.allocation};
    Pad& pad = nth(pads_, (access.core - first_core_) * std::ssize(scratchpads) +
                              static_cast<Index>(access.memory));
    std::vector<Use>* uses = &pad.uses;
    if (access.lease >= 0) {
      Lease& lease = current(pad, access.lease);
      for (const Use& earlier : lease.inherited) conflict(use, earlier);
      uses = &lease.uses;
    }
    const bool is_filled = access.writes || std::ranges::any_of(*uses, [&](const Use& other) {
                             return other.kind == AccessKind::writes && other.overlaps(use);
                           });
    add(use, *uses, conflict);
    return is_filled ? std::nullopt : std::optional(use);
  }

  /// Accesses to GM are stored by square patches of the matrix, so that each list stays short.
  void add(const GlobalAccess& access, const char* name, const Event& event, const auto& conflict) {
    constexpr Index side = 128;
    if (!nth(listing_.arrays, access.array).written) return;
    const AccessKind kind = access.adds     ? AccessKind::adds
                            : access.writes ? AccessKind::writes
                                            : AccessKind::reads;
    auto& patches = global_[access.array];
    for (Index row = round_down(access.rows.begin, side); row < access.rows.end(); row += side) {
      for (Index column = round_down(access.columns.begin, side); column < access.columns.end();
           column += side) {
        add({intersection(access.rows, {row, side}), intersection(access.columns, {column, side}),
             kind, name, event},
            patches[{access.matrix, row, column}], conflict);
      }
    }
  }

 private:
  struct Lease {
    int number;
    Range bytes;  // Those that no later lease has taken.
    bool is_current = true;
    std::vector<Use> uses{};
    std::vector<Use> inherited{};  // Each pipe's last use of the leases that had its bytes before.
  };

  struct Pad {
    std::vector<Use> uses;
    std::vector<Lease> leases;
  };

  /// Also drops the accesses that are now redundant, because whatever races with them also races
  /// with this one.
  static void add(const Use& use, std::vector<Use>& uses, const auto& conflict) {
    const bool writes = use.kind == AccessKind::writes;
    std::erase_if(uses, [&](const Use& other) {
      if (!use.overlaps(other)) return false;
      if (writes || use.kind != other.kind) conflict(use, other);
      return (writes || (use.kind == other.kind && other.event.port == use.event.port)) &&
             use.covers(other);
    });
    uses.push_back(use);
  }

  /// Returns the lease, and gives it its bytes if it does not have them.
  Lease& current(Pad& pad, int number) const {
    // NOLINTNEXTLINE(modernize-loop-convert): clang 14 cannot compile a reverse view.
    for (auto lease = pad.leases.rbegin(); lease != pad.leases.rend(); ++lease) {
      if (lease->number == number && lease->is_current) return *lease;
    }
    Lease next{number, nth(listing_.leases, number).range()};
    std::erase_if(pad.leases, [&](Lease& old) {
      const Range taken = intersection(old.bytes, next.bytes);
      if (taken.size == 0) return false;
      for (const Use& use : old.uses) inherit(next, use);
      old.is_current = false;
      if (taken.begin == old.bytes.begin) {
        old.bytes = old.bytes.part(taken.size, old.bytes.size);
      } else if (taken.end() == old.bytes.end()) {
        old.bytes.size -= taken.size;
      }
      return old.bytes.size == 0;
    });
    return pad.leases.emplace_back(std::move(next));
  }

  static void inherit(Lease& lease, Use use) {
    use.bytes = lease.bytes;
    for (Use& other : lease.inherited) {
      if (other.event.port != use.event.port) continue;
      if (other.event.position < use.event.position) other = use;
      return;
    }
    lease.inherited.push_back(use);
  }

  const Listing& listing_;
  Index first_core_;
  std::vector<Pad> pads_;
  std::unordered_map<int, std::map<std::array<Index, 3>, std::vector<Use>>> global_;
};

}  // namespace tilewright::aicore::detail
