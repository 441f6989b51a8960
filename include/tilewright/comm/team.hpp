#pragma once

#include "tilewright/comm/agreement.hpp"
#include "tilewright/comm/launcher_watch.hpp"
#include "tilewright/comm/symmetric_memory.hpp"
#include "tilewright/core/scope_exit.hpp"
#include "tilewright/runtime/allocation.hpp"
#include "tilewright/runtime/thread_pool.hpp"

namespace tilewright::comm {

/// The options of a team. Every rank must give the same sizes.
struct TeamOptions {
  WaitLimits wait_limits{};

  /// This is the size of each of a rank's 8 stages, and so limits a cluster. It is raised to at
  /// least 64 KiB per rank. Between hosts, each stage has an inbox of the same size. Only the pages
  /// that are used take memory.
  Index stage_bytes = Index{8} << 20;

  /// This is the size of each rank's memory in `Team::symmetric`.
  Index spare_bytes = 0;

  /// This overrules the detected host name. Ranks share memory only if they give the same name.
  std::string host{};
};

namespace detail {

using tilewright::detail::ScopeExit;

/// Divides a team's symmetric memory and flags. The user's come first, then those of the two
/// channels, and then those of the Agreement.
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

  /// Returns a positive number that differs between layouts, for the ranks to compare.
  Index fingerprint() const {
    return (spare_bytes_ / cache_line_bytes << 25) + size_.message_bytes / cache_line_bytes;
  }

  Index bytes() const { return offset(2) + Agreement::channel_size.bytes(ranks_); }

 private:
  /// Every message has room for at least a row of 16384 floats.
  static constexpr Index least_message_bytes = Index{64} << 10;

  Index offset(int channel) const { return spare_bytes_ + channel * size_.bytes(ranks_); }
  static int first_flag(int channel) { return spare_flags + channel * Channel::flags; }

  int ranks_;
  Index spare_bytes_;
  Channel::Size size_;
};

/// The state that a team keeps between calls.
struct TeamState {
  TeamState(Topology topology, const TeamLayout& layout, const WaitLimits& wait_limits)
      : transport(std::move(topology), layout.bytes(), wait_limits),
        channels{layout.channel(transport, 0), layout.channel(transport, 1)},
        agreement(layout.agreement(transport)),
        spare_bytes(layout.spare_bytes()) {}

  Transport transport;
  std::array<Channel, 2> channels;  ///< The second is for operators that forward or return results.
  Agreement agreement;
  Index spare_bytes;

  // These pools start their threads only when a call first asks for `comm_workers`. `both_sides`
  // runs the computation and the communication side by side, and `engines` has the dedicated
  // workers.
  ThreadPool both_sides{2};
  ThreadPool engines{1};

  LauncherWatch launcher;
  std::atomic_flag in_call;
  Index calls = 0;  ///< This counts the calls that have begun, including refused ones.
};

/// One rank's part in a collective call. It tracks how far the ranks have agreed on the call, which
/// decides how a failure is reported to the others.
class Collective {
 public:
  explicit Collective(TeamState& team) : team_(team) {}

  TeamState& team() const { return team_; }
  Transport& transport() const { return team_.transport; }

  /// Exchanges numbers with all ranks, and calls `take` with each rank's in rank order. This rank
  /// may still refuse the call afterwards, and must still `propose` it.
  Status exchange_numbers(std::string_view call, std::span<const Index> numbers,
                          FunctionRef<void(std::span<const Index>)> take) {
    TILEWRIGHT_TRY(propose(call, numbers));
    TILEWRIGHT_TRY(collect(take));
    step_ = Step::checking;
    return {};
  }

  /// Tells the others that this rank's arguments are valid. The rank may then compute, but must
  /// `confirm` before it sends.
  Status propose(std::string_view call, std::span<const Index> numbers = {}) {
    step_ = Step::proposed;
    return team_.agreement.propose(call, numbers);
  }

  /// Waits until all ranks have proposed the same call. After that it returns at once.
  Status confirm() {
    return step_ == Step::agreed ? Status() : collect([](std::span<const Index>) {});
  }

  /// Confirms the call, and waits until all of this rank's data has been sent.
  Status finish() {
    TILEWRIGHT_TRY(confirm());
    return transport().flush();
  }

  /// Ends this rank's part. A failure before `propose` is sent as a refusal, which leaves the team
  /// usable. All ranks already know of a disagreement. Any other failure breaks the team.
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

/// Breaks the team because two threads called it at once. The second call has no place in the order
/// of calls, so the ranks would be out of step from then on.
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

/// One rank's membership of a team, as created by the functions in comm/join.hpp. All ranks must
/// make the same calls in the same order, one at a time. The rank leaves when this object is
/// destroyed.
///
/// If one rank refuses a call's arguments, or the ranks make different calls, that call fails on
/// every rank and the team stays usable. Once a rank is lost or late, every call fails.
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

/// Gives the library access to the private parts of a Team.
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
