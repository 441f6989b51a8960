#pragma once

#include <optional>
#include <queue>

#include "tilewright/aicore/arch/l2_cache.hpp"

namespace tilewright::aicore::detail {

/// The transfers between GM and the cores. Each flows as fast as its core can ask for it, unless
/// together they ask too much of GM or L2: then those that need it slow down in proportion. Times
/// are in cycles.
class Fabric {
 public:
  explicit Fabric(const Listing& listing)
      : fit_(listing.chip.calibration),
        gm_rate_(1000 * listing.chip.gm_terabytes_a_second / listing.chip.gigahertz *
                 fit_.gm_efficiency),
        l2_rate_(1000 * listing.chip.l2_terabytes_a_second / listing.chip.gigahertz),
        cache_(listing) {}

  double now() const { return now_; }
  double bytes_from_gm() const { return bytes_from_gm_; }

  /// Its pipe would need `least_cycles` for it. It is known by `ticket` when it ends.
  void request(const GlobalAccess& access, double begin, double least_cycles, int ticket) {
    waiting_.push({&access, std::max(begin, now_), least_cycles, ticket});
  }

  /// Goes on until a transfer ends, and gives its ticket; or nothing if there are none.
  std::optional<int> finish_one() {
    while (!flows_.empty() || !waiting_.empty()) {
      set_rates();
      const auto first = std::ranges::min_element(flows_, {}, &Flow::cycles_left);
      const bool ends = first != flows_.end() &&
                        (waiting_.empty() || now_ + first->cycles_left() <= waiting_.top().begin);
      if (ends) {
        pass(first->cycles_left());
        return finish(first);
      }
      pass(waiting_.top().begin - now_);
      admit(waiting_.top());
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

  struct Flow : Request {
    double bytes_left;
    double missing;      // The share of it that L2 lacks.
    double readers = 1;  // Of the same tile at this moment, itself included.

    // These follow from the above, in bytes a cycle.
    double wanted_rate = 0;
    double gm_load = 0;
    double l2_load = 0;
    double rate = 0;

    double cycles_left() const { return bytes_left / rate; }
  };

  void admit(const Request& request) {
    const GlobalAccess& access = *request.access;
    // A write stays in L2, and costs GM's time only when it pushes an earlier one out.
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

  void set_demand(Flow& flow) const {
    const GlobalAccess& access = *flow.access;
    const double of_runs = 1 + fit_.run_bytes / access.run_bytes;
    const double waste = access.aligned ? of_runs : of_runs / fit_.unaligned_speed;
    const double awaited = access.writes ? 0 : flow.missing;
    const double cycles_a_byte = (awaited / fit_.gm_core_rate + (1 - awaited) / fit_.l2_core_rate) *
                                 waste * access.effort * (1 + fit_.contention * (flow.readers - 1));
    flow.wanted_rate = 1 / std::max(cycles_a_byte, flow.least_cycles / access.bytes);
    flow.gm_load = flow.wanted_rate * of_runs * flow.missing / flow.readers;
    flow.l2_load = flow.wanted_rate * waste;
  }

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

  void pass(double cycles) {
    if (cycles <= 0) return;
    for (Flow& flow : flows_) flow.bytes_left = std::max(flow.bytes_left - cycles * flow.rate, 0.0);
    now_ += cycles;
  }

  Calibration fit_;
  double gm_rate_;
  double l2_rate_;
  L2Cache cache_;
  std::priority_queue<Request, std::vector<Request>, std::greater<>> waiting_;
  std::vector<Flow> flows_;
  double now_ = 0;
  double bytes_from_gm_ = 0;
};

}  // namespace tilewright::aicore::detail
