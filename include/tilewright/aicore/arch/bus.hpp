#pragma once

#include <optional>

#include "tilewright/aicore/arch/l2_cache.hpp"

namespace tilewright::aicore::detail {

/// A copy between a core and GM, for which its pipe alone would need `least_cycles`.
struct Transfer {
  const GlobalAccess* access;
  double begin;
  double least_cycles;
  int ticket;
};

/// Times the transfers that share one card's memory, or one direction of a link. Each runs as fast
/// as its core can request data. If together they exceed a bandwidth, the transfers that use it
/// slow down in proportion. Times are in cycles, and rates in bytes a cycle.
class Bus {
 public:
  Bus(const Listing& listing, bool is_link) : calibration_(listing.chip.calibration) {
    const Chip& chip = listing.chip;
    gm_rate_ = 1000 * chip.gm_terabytes_a_second / chip.gigahertz * calibration_.gm_efficiency;
    rate_ = is_link ? chip.links.gigabytes_a_second * chip.links.efficiency / chip.gigahertz
                    : 1000 * chip.l2_terabytes_a_second / chip.gigahertz;
    if (!is_link) cache_.emplace(listing);
  }

  double bytes_read = 0;
  double bytes_from_gm = 0;
  double bytes_on_link = 0;

  /// When the next transfer ends, unless another begins before then.
  double next_end() const { return next_end_; }

  void start(const Transfer& transfer) {
    advance_to(transfer.begin);
    const GlobalAccess& access = *transfer.access;
    // A write stays in L2, and uses GM's bandwidth only when it evicts earlier data.
    const bool reaches_gm = cache_ && (!access.writes || cache_->is_full());
    Flow flow{transfer, access.bytes, reaches_gm ? cache_->missing_share(access) : 0};
    for (Flow& other : flows_) {
      if (!other.access->same_tile(access)) continue;
      ++flow.readers;
      ++other.readers;
      set_demand(other);
    }
    set_demand(flow);
    flows_.push_back(flow);
    set_rates();
  }

  /// Ends the next transfer, and returns its ticket.
  int finish() {
    advance_to(next_end_);
    const Flow flow = nth(flows_, first_);
    const GlobalAccess& access = *flow.access;
    flows_.erase(flows_.begin() + first_);
    if (cache_) {
      cache_->use(access);
      bytes_read += access.writes ? 0 : access.bytes;
      bytes_from_gm += access.writes ? 0 : flow.missing * access.bytes;
    } else {
      bytes_on_link += access.bytes;
    }
    for (Flow& other : flows_) {
      if (!other.access->same_tile(access)) continue;
      --other.readers;
      other.missing = 0;
      set_demand(other);
    }
    set_rates();
    return flow.ticket;
  }

 private:
  static constexpr double never = std::numeric_limits<double>::infinity();

  /// A transfer in progress.
  struct Flow : Transfer {
    double bytes_left;
    double missing;      // This fraction of it is not in L2.
    double readers = 1;  // This many flows, including this one, use the same tile now.

    // These rates are derived from the fields above.
    double wanted_rate = 0;
    double gm_load = 0;
    double load = 0;  // On L2, or on the link.
    double rate = 0;
  };

  /// Computes the rate that a flow would have with unlimited bandwidth, and the loads that it would
  /// then make.
  void set_demand(Flow& flow) const {
    const GlobalAccess& access = *flow.access;
    const double run_overhead = 1 + calibration_.run_bytes / access.run_bytes;
    const double waste =
        run_overhead * std::lerp(1, 1 / calibration_.unaligned_speed, access.unaligned);
    const double read_misses = access.writes ? 0 : flow.missing;
    const double cycles_per_byte =
        (read_misses / calibration_.gm_core_rate + (1 - read_misses) / calibration_.l2_core_rate) *
        waste * access.effort *
        (1 + calibration_.contention * (flow.readers > 1 ? std::log2(flow.readers) : 0));
    flow.wanted_rate = 1 / std::max(cycles_per_byte, flow.least_cycles / access.bytes);
    flow.gm_load = flow.wanted_rate * run_overhead * flow.missing / flow.readers;
    flow.load = flow.wanted_rate * (cache_ ? waste : 1);
  }

  /// Scales the flows' rates down to the bandwidth that there is, and finds the first to end.
  void set_rates() {
    double gm_load = 0;
    double load = 0;
    for (const Flow& flow : flows_) {
      gm_load += flow.gm_load;
      load += flow.load;
    }
    const double share = rate_ / std::max(load, rate_);
    const double through_gm = std::min(share, gm_rate_ / std::max(gm_load, gm_rate_));
    next_end_ = never;
    for (Flow& flow : flows_) {
      flow.rate = flow.wanted_rate * (flow.missing > 0 ? through_gm : share);
      if (const double end = now_ + flow.bytes_left / flow.rate; end < next_end_) {
        next_end_ = end;
        first_ = &flow - flows_.data();
      }
    }
  }

  void advance_to(double time) {
    const double cycles = time - std::exchange(now_, time);
    for (Flow& flow : flows_) flow.bytes_left = std::max(flow.bytes_left - cycles * flow.rate, 0.0);
  }

  const Calibration& calibration_;
  double gm_rate_;
  double rate_;
  std::optional<L2Cache> cache_;
  std::vector<Flow> flows_;
  double now_ = 0;
  double next_end_ = never;
  Index first_ = 0;
};

}  // namespace tilewright::aicore::detail
