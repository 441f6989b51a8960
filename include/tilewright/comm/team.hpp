#pragma once

#include "tilewright/comm/agreement.hpp"
#include "tilewright/comm/launcher_watch.hpp"
#include "tilewright/comm/symmetric_memory.hpp"
#include "tilewright/runtime/allocation.hpp"
#include "tilewright/runtime/thread_pool.hpp"

namespace tilewright::comm {

/// Every rank must give the same sizes.
struct TeamOptions {
  WaitLimits wait_limits{};

  /// Of each of a rank's 8 stages, which bounds a cluster; but at least 64 KiB for each rank.
  /// Between
  /// hosts each has an inbox of that size too. Only pages that are used take memory.
  Index stage_bytes = Index{8} << 20;

  /// Of `Team::symmetric`.
  Index spare_bytes = 0;

  /// In place of the host that is detected. Ranks share memory only if theirs is the same.
  std::string host{};
};

namespace detail {

/// Calls a function when the scope ends, whether by a return or by an exception.
template <class Function>
class ScopeExit {
 public:
  explicit ScopeExit(Function function) : function_(function) {}
  ScopeExit(const ScopeExit&) = delete;
  ScopeExit& operator=(const ScopeExit&) = delete;
  ~ScopeExit() { function_(); }

 private:
  Function function_;
};

/// A team's symmetric memory and flags: the caller's, the two channels', then the agreement's.
class TeamLayout {
 public:
  static constexpr int most_ranks = 1024;
  static constexpr int spare_flags = SymmetricMemory::flag_count;
  static constexpr int joined_flag = spare_flags + 3 * Channel::flags;
  static_assert(joined_flag < Transport::flag_count);

  static Status check(const TeamOptions& options, Index ranks) {
    constexpr Index most_bytes = Index{1} << 30;
    if (ranks < 1 || ranks > most_ranks)
      return invalid_value("the team has ", ranks, " ranks; it must have from 1 to ", most_ranks);
    if (options.stage_bytes < 1 || options.stage_bytes > most_bytes)
      return invalid_value("stage_bytes is ", options.stage_bytes, "; it must be from 1 to 2^30");
    if (options.spare_bytes < 0 || options.spare_bytes > 64 * most_bytes)
      return invalid_value("spare_bytes is ", options.spare_bytes, "; it must be from 0 to 2^36");
    return check_timeout(options.wait_limits);
  }

  TeamLayout(const TeamOptions& options, int ranks)
      : ranks_(ranks),
        spare_bytes_(round_up(options.spare_bytes, cache_line_bytes)),
        size_{
            round_up(std::max(options.stage_bytes / ranks, least_message_bytes), cache_line_bytes),
            ranks} {}

  Channel channel(Transport& transport, int number) const {
    return {transport, size_, offset(number), first_flag(number)};
  }

  Agreement agreement(Transport& transport) const { return {transport, offset(2), first_flag(2)}; }
  Index spare_bytes() const { return spare_bytes_; }

  /// A positive number, which differs between layouts.
  Index fingerprint() const {
    return (spare_bytes_ / cache_line_bytes << 25) + size_.message_bytes / cache_line_bytes;
  }

  Index bytes() const { return offset(2) + Agreement::channel_size.bytes(ranks_); }

 private:
  /// A row of 16384 floats.
  static constexpr Index least_message_bytes = Index{64} << 10;

  Index offset(int channel) const { return spare_bytes_ + channel * size_.bytes(ranks_); }
  static int first_flag(int channel) { return spare_flags + channel * Channel::flags; }

  int ranks_;
  Index spare_bytes_;
  Channel::Size size_;
};

/// All that a team keeps from call to call.
struct TeamState {
  TeamState(Topology topology, const TeamLayout& layout, const WaitLimits& wait_limits)
      : transport(std::move(topology), layout.bytes(), wait_limits),
        channels{layout.channel(transport, 0), layout.channel(transport, 1)},
        agreement(layout.agreement(transport)),
        spare_bytes(layout.spare_bytes()) {}

  Transport transport;
  std::array<Channel, 2> channels;  ///< For an operator that sends its results on, or back.
  Agreement agreement;
  Index spare_bytes;

  // Threads that are dedicated to communication start when a call first asks for them.
  ThreadPool both_sides{2};
  ThreadPool engines{1};

  LauncherWatch launcher;
  std::atomic_flag in_call;
  Index calls = 0;  ///< That have been begun, the refused ones too.
};

/// One call of all the ranks, as one of them takes part in it.
class Collective {
 public:
  explicit Collective(TeamState& team) : team_(team) {}

  TeamState& team() const { return team_; }
  Transport& transport() const { return team_.transport; }

  /// Waits for every rank's numbers, which `take` is given in turn.
  Status exchange_numbers(std::string_view call, std::span<const Index> numbers,
                          FunctionRef<void(std::span<const Index>)> take) {
    TILEWRIGHT_TRY(propose(call, numbers));
    TILEWRIGHT_TRY(collect(take));
    step_ = Step::checking;
    return {};
  }

  /// Says that this rank's arguments are sound. It may then compute, but not send.
  Status propose(std::string_view call, std::span<const Index> numbers = {}) {
    step_ = Step::proposed;
    return team_.agreement.propose(call, numbers);
  }

  /// Waits, the first time, until all have proposed the same.
  Status confirm() {
    return step_ == Step::agreed ? Status() : collect([](std::span<const Index>) {});
  }

  /// Waits until the others need nothing more of this rank.
  Status finish() {
    TILEWRIGHT_TRY(confirm());
    return transport().flush();
  }

  /// Lets the others know how this rank's part has ended.
  Status conclude(const Status& outcome) {
    if (outcome.ok()) return finish();
    if (step_ == Step::checking) {
      static_cast<void>(team_.agreement.refuse(outcome.message()));
    } else if (step_ != Step::disagreed) {
      static_cast<void>(transport().fail_own_rank("failed: " + outcome.message()));
    }
    return outcome;
  }

 private:
  enum class Step : std::uint8_t { checking, proposed, agreed, disagreed };

  Status collect(FunctionRef<void(std::span<const Index>)> take) {
    Status verdict = team_.agreement.collect(take);
    step_ = verdict.ok() ? Step::agreed : Step::disagreed;
    return verdict;
  }

  TeamState& team_;
  Step step_ = Step::checking;
};

/// It has no place in the order of the calls, so the ranks would be out of step from then on.
inline Status refuse_second_call(TeamState& team) {
  return team.transport.fail_own_rank("made two calls at once; a team takes one at a time");
}

/// Runs `body` as this rank's part in the team's next call.
inline Status call(TeamState& team, FunctionRef<Status(Collective&)> body) {
  if (!team.transport.is_in_own_process())
    return comm_error("this process is the child of a fork, and the team is its parent's");
  if (team.in_call.test_and_set(std::memory_order_acquire)) return refuse_second_call(team);
  const ScopeExit leave_call([&] {
    team.transport.set_in_call(false);
    team.in_call.clear(std::memory_order_release);
  });
  team.transport.set_in_call(true);
  ++team.calls;
  TILEWRIGHT_TRY(team.transport.status());
  if (team.launcher.has_ended()) return team.transport.fail("the launcher has ended");
  Collective all(team);
  try {
    return all.conclude(tilewright::detail::catching_allocation([&] { return body(all); }));
  } catch (...) {
    static_cast<void>(all.conclude(invalid_value("an exception was thrown")));
    throw;
  }
}

struct TeamAccess;

}  // namespace detail

/// One rank's membership of a team; comm/join.hpp makes them. All ranks make the same calls in the
/// same order, one at a time. A rank leaves when this is destroyed.
///
/// A call whose arguments one rank refuses, or that differs between ranks, fails on every rank, and
/// the team goes on. Once a rank is lost or late, every call fails.
class Team {
 public:
  int rank() const { return state_->transport.rank(); }
  int size() const { return state_->transport.size(); }
  bool spans_hosts() const { return state_->transport.spans_hosts(); }
  SymmetricMemory symmetric() const { return {state_->transport, state_->spare_bytes}; }

  Status barrier() {
    return call(*state_, [](detail::Collective& all) { return all.propose("barrier"); });
  }

  /// Takes this rank's turn in a call that it cannot make, so that the others do not wait for it.
  /// It returns `why`, which must be a failure.
  Status refuse(const Status& why) {
    return call(*state_, [&](detail::Collective& /*all*/) { return why; });
  }

 private:
  friend struct detail::TeamAccess;

  explicit Team(std::unique_ptr<detail::TeamState> state) : state_(std::move(state)) {}

  std::unique_ptr<detail::TeamState> state_;
};

namespace detail {

struct TeamAccess {
  static Team make(Topology topology, const TeamOptions& options) {
    const TeamLayout layout(options, topology.size);
    return Team(std::make_unique<TeamState>(std::move(topology), layout, options.wait_limits));
  }

  static TeamState& state(const Team& team) { return *team.state_; }
};

inline Status call(Team& team, FunctionRef<Status(Collective&)> body) {
  return call(TeamAccess::state(team), body);
}

}  // namespace detail
}  // namespace tilewright::comm
