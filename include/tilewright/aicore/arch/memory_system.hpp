#pragma once

#include <optional>
#include <queue>

#include "tilewright/aicore/arch/l2_cache.hpp"

namespace tilewright::aicore::detail {

/// Times the transfers between GM and the cores, in cycles. Each runs as fast as its core can
/// request data. If together they exceed the bandwidth of GM or L2, the transfers that use that
/// memory slow down in proportion.
class MemorySystem {
 public:
  explicit MemorySystem(const Listing& listing)
      : calibration_(listing.chip.calibration),
        gm_rate_(1000 * listing.chip.gm_terabytes_a_second / listing.chip.gigahertz *
                 calibration_.gm_efficiency),
        l2_rate_(1000 * listing.chip.l2_terabytes_a_second / listing.chip.gigahertz),
        cache_(listing) {}

  double now() const { return now_; }
  double bytes_from_gm() const { return bytes_from_gm_; }

  /// Queues a transfer, for which its pipe alone would need `least_cycles`. `finish_one` returns
  /// `ticket` when it ends.
  void request(const GlobalAccess& access, double begin, double least_cycles, int ticket) {
    waiting_.push({&access, std::max(begin, now_), least_cycles, ticket});
  }

  /// Advances time until a transfer ends, and returns its ticket. Returns nothing if there are no
  /// transfers.
  std::optional<int> finish_one() {
    while (!flows_.empty() || !waiting_.empty()) {
      set_rates();
      const auto first = std::ranges::min_element(flows_, {}, &Flow::cycles_left);
      const bool ends = first != flows_.end() &&
                        (waiting_.empty() || now_ + first->cycles_left() <= waiting_.top().begin);
      if (ends) {
        advance_time(first->cycles_left());
        return finish(first);
      }
      advance_time(waiting_.top().begin - now_);
      start(waiting_.top());
      waiting_.pop();
    }
    return std::nullopt;
  }

 private:
  struct Request {
    const GlobalAccess* access;
    double begin;
    double least_cycles;
    int ticket;

    bool operator>(const Request& other) const {
      return std::pair(begin, ticket) > std::pair(other.begin, other.ticket);
    }
  };

  /// A transfer in progress.
  struct Flow : Request {
    double bytes_left;
    double missing;      // This fraction of it is not in L2.
    double readers = 1;  // This many flows, including this one, use the same tile now.

    // These rates are derived from the fields above, and are in bytes a cycle.
    double wanted_rate = 0;
    double gm_load = 0;
    double l2_load = 0;
    double rate = 0;

    double cycles_left() const { return bytes_left / rate; }
  };

  void start(const Request& request) {
    const GlobalAccess& access = *request.access;
    // A write stays in L2, and uses GM's bandwidth only when it evicts earlier data.
    const bool reaches_gm = !access.writes || cache_.is_full();
    Flow flow{request, access.bytes, reaches_gm ? cache_.missing_share(access) : 0};
    for (Flow& other : flows_) {
      if (!other.access->same_tile(access)) continue;
      ++flow.readers;
      ++other.readers;
      set_demand(other);
    }
    set_demand(flow);
    flows_.push_back(flow);
  }

  int finish(std::vector<Flow>::iterator finished) {
    const Flow flow = *finished;
    flows_.erase(finished);
    cache_.use(*flow.access);
    if (!flow.access->writes) bytes_from_gm_ += flow.missing * flow.access->bytes;
    for (Flow& other : flows_) {
      if (!other.access->same_tile(*flow.access)) continue;
      --other.readers;
      other.missing = 0;
      set_demand(other);
    }
    return flow.ticket;
  }

  /// Computes the rate that a flow would have with unlimited bandwidth, and the load that it would
  /// then put on GM and L2.
  void set_demand(Flow& flow) const {
    const GlobalAccess& access = *flow.access;
    const double run_overhead = 1 + calibration_.run_bytes / access.run_bytes;
    const double waste =
        access.aligned ? run_overhead : run_overhead / calibration_.unaligned_speed;
    const double read_misses = access.writes ? 0 : flow.missing;
    const double cycles_per_byte =
        (read_misses / calibration_.gm_core_rate + (1 - read_misses) / calibration_.l2_core_rate) *
        waste * access.effort * (1 + calibration_.contention * (flow.readers - 1));
    flow.wanted_rate = 1 / std::max(cycles_per_byte, flow.least_cycles / access.bytes);
    flow.gm_load = flow.wanted_rate * run_overhead * flow.missing / flow.readers;
    flow.l2_load = flow.wanted_rate * waste;
  }

  /// Scales the flows' rates down to the bandwidth that there is.
  void set_rates() {
    double gm_load = 0;
    double l2_load = 0;
    for (const Flow& flow : flows_) {
      gm_load += flow.gm_load;
      l2_load += flow.l2_load;
    }
    const double through_l2 = l2_rate_ / std::max(l2_load, l2_rate_);
    const double through_gm = std::min(through_l2, gm_rate_ / std::max(gm_load, gm_rate_));
    for (Flow& flow : flows_)
      flow.rate = flow.wanted_rate * (flow.missing > 0 ? through_gm : through_l2);
  }

  void advance_time(double cycles) {
    if (cycles <= 0) return;
    for (Flow& flow : flows_) flow.bytes_left = std::max(flow.bytes_left - cycles * flow.rate, 0.0);
    now_ += cycles;
  }

  Calibration calibration_;
  double gm_rate_;
  double l2_rate_;
  L2Cache cache_;
  std::priority_queue<Request, std::vector<Request>, std::greater<>> waiting_;
  std::vector<Flow> flows_;
  double now_ = 0;
  double bytes_from_gm_ = 0;
};

}  // namespace tilewright::aicore::detail
