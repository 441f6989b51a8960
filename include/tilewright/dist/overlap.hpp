#pragma once

#include "tilewright/comm/team.hpp"
#include "tilewright/core/interrupt.hpp"
#include "tilewright/runtime/workers.hpp"

namespace tilewright::dist::detail {

using tilewright::detail::Workers;

/// A function that the given workers run for the cluster with the given number.
using ClusterStep = FunctionRef<Status(Index, const Workers&)>;

/// A step of communication that runs `lead` clusters ahead of the computation, or behind it if
/// `lead` is negative.
struct CommStep {
  Index lead;
  ClusterStep run;
};

/// Polls the transport from the computing workers, at most every 200 µs, because MPI advances
/// transfers only while it is being called.
class TransportPoller {
 public:
  /// `other` is the user's own callback, which is called every time. It may be null.
  TransportPoller(comm::detail::Transport& transport, const ProgressCallback* other)
      : transport_(transport), other_(other) {}

  void operator()() const {
    constexpr Index nanoseconds_between = 200'000;
    if (other_ != nullptr) (*other_)();
    const Index now = tilewright::detail::Timeline::now();
    if (now < due_.load(std::memory_order_relaxed)) return;
    if (!transport_.serves_any_thread() && std::this_thread::get_id() != caller_) return;
    due_.store(now + nanoseconds_between, std::memory_order_relaxed);
    transport_.progress();
  }

 private:
  comm::detail::Transport& transport_;
  const ProgressCallback* other_;
  std::thread::id caller_ = std::this_thread::get_id();
  mutable std::atomic<Index> due_{0};
};

/// The pipeline of every distributed operator. Each turn computes one cluster, and runs the
/// communication steps in order for other clusters. The same workers run those steps after the
/// computation, or dedicated workers run them during it.
///
/// A step waits only for what other ranks do in earlier steps of the same turn, or in earlier
/// turns, and no worker waits for another. The pipeline therefore cannot deadlock on any executor.
class Overlap {
 public:
  /// `dedicated` may have a count of 0.
  Overlap(comm::detail::TeamState& team, const Workers& computing, const Workers& dedicated)
      : team_(team), computing_(computing), dedicated_(dedicated) {}

  const Workers& computing() const { return computing_; }

  /// `compute` is null for a plain collective.
  Status run(Index clusters, const ClusterStep* compute,
             std::span<const CommStep> comm_steps) const {
    const auto is_cluster = [&](Index number) { return number >= 0 && number < clusters; };
    const auto [last, first] = std::ranges::minmax(comm_steps, {}, &CommStep::lead);
    for (Index turn = -std::max<Index>(first.lead, 0);
         turn < clusters - std::min<Index>(last.lead, 0); ++turn) {
      tilewright::detail::check_interrupt();
      const auto communicate = [&](const Workers& workers) {
        for (const auto& [lead, step] : comm_steps) {
          if (is_cluster(turn + lead)) TILEWRIGHT_TRY(step(turn + lead, workers));
        }
        return Status();
      };
      const bool computes = compute != nullptr && is_cluster(turn);
      if (computes && dedicated_.count > 0) {
        TILEWRIGHT_TRY(side_by_side([&] { return (*compute)(turn, computing_); },
                                    [&] { return communicate(dedicated_); }));
        continue;
      }
      if (computes) TILEWRIGHT_TRY((*compute)(turn, computing_));
      TILEWRIGHT_TRY(communicate(computing_));
    }
    return {};
  }

 private:
  /// Runs both functions at once. The pool starts task 0 immediately on the calling thread, so the
  /// other task can safely keep polling the transport until the computation ends.
  Status side_by_side(FunctionRef<Status()> compute, FunctionRef<Status()> communicate) const {
    std::array<Status, 2> outcomes;
    std::atomic<bool> computing{true};
    team_.both_sides.run(2, [&](int side) {
      if (side == 0) {
        const comm::detail::ScopeExit done([&] { computing = false; });
        outcomes[0] = compute();
        return;
      }
      outcomes[1] = communicate();
      for (; computing && team_.transport.spans_hosts();
           std::this_thread::sleep_for(std::chrono::microseconds(50)))
        team_.transport.progress();
    });
    return outcomes[0].ok() ? outcomes[1] : outcomes[0];
  }

  comm::detail::TeamState& team_;
  Workers computing_;
  Workers dedicated_;
};

}  // namespace tilewright::dist::detail
