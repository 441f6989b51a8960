#pragma once

#include <thread>
#include <vector>

#include "tilewright/comm/link.hpp"
#include "tilewright/comm/mailbox.hpp"
#include "tilewright/comm/segment.hpp"
#include "tilewright/comm/wait.hpp"
#include "tilewright/core/compiler.hpp"
#include "tilewright/runtime/fork.hpp"
#include "tilewright/runtime/timeline.hpp"

namespace tilewright::comm::detail {

using tilewright::detail::nth;

/// How one rank reaches the other ranks of its team.
struct Topology {
  int rank;
  int size;
  /// These ranks, in order and including this one, share the segment.
  std::vector<int> neighbours;
  std::shared_ptr<Segment> segment{};
  std::unique_ptr<Link> link{};  ///< This is null if all ranks are on this host.
};

/// Implements symmetric memory and flags, through a Segment for the ranks of this host and through
/// a Link for the others.
///
/// Any thread may use it. Once it has failed, for example by a time-out, the failure is permanent
/// and reaches the waits of every rank.
class Transport {
 public:
  /// The last flag of a PeerState is reserved for the replies to `get`.
  static constexpr int flag_count = PeerState::flag_count - 1;

  Transport(Topology topology, Index bytes, WaitLimits wait_limits)
      : rank_(topology.rank),
        size_(topology.size),
        wait_limits_(std::move(wait_limits)),
        segment_(std::move(topology.segment)),
        link_(std::move(topology.link)),
        mailboxes_(static_cast<std::size_t>(size_)) {
    std::byte* part = segment_->data();
    for (const int neighbour : topology.neighbours) {
      nth(mailboxes_, neighbour) = {part, size_};
      part += Mailbox::bytes(size_, bytes);
    }
    for (const int neighbour : topology.neighbours) {
      mailbox(neighbour).of(rank_).process = getpid();
      mailbox(neighbour).of(rank_).presence = Presence::joined;
    }
  }

  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;

  ~Transport() {
    if (is_in_own_process() && !failed_) announce(Presence::left, {});
    if (link_) is_in_own_process() ? close_link() : abandon_link();
  }

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool spans_hosts() const { return link_ != nullptr; }

  /// Returns false if MPI was initialised for a single thread, which must then be the only caller.
  bool serves_any_thread() const { return !link_ || link_->serves_any_thread(); }

  /// Returns false in the child of a fork, which must not use the transport.
  bool is_in_own_process() const { return generation_ == tilewright::detail::fork_generation(); }

  /// Returns that rank's symmetric memory, or null if the rank is on another host.
  std::byte* memory(int rank) const { return mailbox(rank).memory(); }

  // The next four functions are those of SymmetricMemory, but they reach all the bytes and flags,
  // and do not check their arguments.

  Status put(int peer, Range from, Index to, Signal then) {
    if (memory(peer) == nullptr) return send(peer, {Control::Kind::signal, rank_, then}, from, to);
    std::memmove(memory(peer) + to, memory(rank_) + from.begin,
                 static_cast<std::size_t>(from.size));
    raise(mailbox(peer), rank_, then);
    return {};
  }

  Status signal(int peer, Signal signal) { return put(peer, {}, 0, signal); }

  Status get(int peer, Range from, Index to) {
    if (memory(peer) != nullptr) {
      std::memmove(memory(rank_) + to, memory(peer) + from.begin,
                   static_cast<std::size_t>(from.size));
      return {};
    }
    const Signal reply{flag_count, ++gets_};
    TILEWRIGHT_TRY(send(peer, {Control::Kind::get, rank_, reply, from, to}, {}, 0));
    return wait({peer, 1}, reply);
  }

  Status wait(Range peers, Signal least) {
    return wait_while(peers, [&](int rank) { return signalled(rank, least.flag) < least.value; });
  }

  /// Returns the value that `peer` last gave this flag.
  Index signalled(int peer, int flag) const { return nth(state_of(peer).flags, flag); }

  /// Marks this rank as being in a call. If it dies there, the other ranks' calls fail even if they
  /// are not yet waiting for it.
  void set_in_call(bool in_call) {
    state_of(rank_).is_in_call.store(in_call, std::memory_order_release);
  }

  /// Waits until this rank's puts have been sent, so that their sources may be reused.
  Status flush() {
    if (!link_) return {};
    return wait_while({0, size_}, [&](int rank) { return sending_to_ == rank; });
  }

  /// Advances the transfers between hosts, unless another thread is using MPI.
  void progress() {
    if (!link_) return;
    std::unique_lock lock(link_mutex, std::try_to_lock);
    if (!lock) return;
    const Status status =
        link_->poll(memory(rank_), [&](const Control& control) { handle_control(control); });
    note_link_state();
    lock.unlock();
    if (!status.ok()) static_cast<void>(fail(status.message()));
  }

  /// Makes every rank fail, and returns this rank's first failure.
  Status fail(const std::string& reason) {
    std::call_once(failing_, [&] {
      failure_ = comm_error(reason);
      failed_ = true;
      announce(Presence::failed, reason);
    });
    return failure_;
  }

  /// Fails with a reason that begins with this rank, such as "rank 1 was interrupted".
  Status fail_own_rank(const std::string& what) {
    return fail("rank " + std::to_string(rank_) + " " + what);
  }

  Status status() const { return failed_ ? failure_ : Status(); }

  /// Records in `timeline` when data is in flight between hosts. A null pointer stops the
  /// recording.
  void trace_link(tilewright::detail::Timeline* timeline) {
    if (!link_) return;
    const std::lock_guard lock(link_mutex);
    link_tracer_ = {timeline};
  }

 private:
  const Mailbox& mailbox(int rank) const { return nth(mailboxes_, rank); }
  PeerState& state_of(int peer) const { return mailbox(rank_).of(peer); }

  static void raise(const Mailbox& at, int from, Signal signal) {
    nth(at.of(from).flags, signal.flag) = signal.value;
    at.doorbell().ring();
  }

  // Waiting

  /// Waits until `is_missing` is false for all of `peers`. The thread spins and yields for 2 ms,
  /// and then sleeps. It checks for failed peers every 10 ms.
  Status wait_while(Range peers, FunctionRef<bool(int)> is_missing) {
    using namespace std::chrono_literals;
    const auto ready = [&] {
      for (Index peer = peers.begin; peer < peers.end(); ++peer) {
        if (is_missing(static_cast<int>(peer))) return false;
      }
      return true;
    };
    if (ready()) return {};
    const Wait wait(wait_limits_);
    for (auto next_check = 1ms;;) {
      progress();
      for (int poll = 0; poll < (link_ ? 1 : 32); ++poll) {
        if (ready()) return {};
        tilewright::detail::spin_hint();
      }
      const auto elapsed = wait.elapsed();
      if (elapsed > next_check) {
        TILEWRIGHT_TRY(check_peers(peers, is_missing, wait));
        next_check += 10ms;
      }
      if (elapsed < 2ms) {
        std::this_thread::yield();
      } else {
        mailbox(rank_).doorbell().sleep_unless(ready, link_ ? 50us : 10'000us);
      }
    }
  }

  /// Fails if a rank has failed or died, if an awaited rank has left, or if the wait was
  /// interrupted or has timed out. A rank's presence is read before its flags, because the rank
  /// writes them in the opposite order.
  Status check_peers(Range peers, FunctionRef<bool(int)> is_missing, const Wait& wait) {
    TILEWRIGHT_TRY(status());
    std::vector<int> dead;
    std::vector<int> gone;
    std::vector<int> late;
    std::vector<int> absent;
    for (int peer = 0; peer < size_; ++peer) {
      const PeerState& state = state_of(peer);
      const bool has_ended = memory(peer) != nullptr && state.presence != Presence::expected &&
                             state.process != getpid() && !segment_->is_held_by_another(peer);
      const Presence presence = state.presence;
      if (presence == Presence::failed) return fail(std::string(state.reason.view()));
      if (has_ended && mailbox(peer).of(peer).is_in_call) {
        dead.push_back(peer);
        continue;
      }
      if (peer < peers.begin || peer >= peers.end() || !is_missing(peer)) continue;
      const bool is_expected = presence == Presence::expected && memory(peer) != nullptr;
      (presence == Presence::left ? gone
       : has_ended                ? dead
       : is_expected              ? absent
                                  : late)
          .push_back(peer);
    }
    if (!dead.empty()) return fail(name_ranks(dead) + " died");
    if (!gone.empty()) return fail(name_ranks(gone) + " left the team, and never made this call");
    if (!wait.check_interrupt().ok()) return fail_own_rank("was interrupted");
    if (!wait.is_over()) return {};
    if (!absent.empty())
      return fail(name_ranks(absent) + " did not join the team" + within(wait_limits_));
    return late.empty() ? Status()
                        : fail(name_ranks(late) + " did not answer" + within(wait_limits_));
  }

  /// Tells every rank that this one has left or failed.
  void announce(Presence presence, std::string_view reason) {
    PeerState& own = state_of(rank_);
    own.reason.assign(reason);
    const Range text{reinterpret_cast<std::byte*>(&own.reason) - memory(rank_), sizeof own.reason};
    for (int peer = 0; peer < size_; ++peer) {
      if (memory(peer) != nullptr) {
        mailbox(peer).of(rank_).reason.assign(reason);
        mailbox(peer).of(rank_).presence = presence;
        mailbox(peer).doorbell().ring();
        continue;
      }
      // All mailboxes have the same layout, so the text lands in the peer's entry for this rank.
      const auto kind =
          presence == Presence::left ? Control::Kind::leaving : Control::Kind::failing;
      const std::lock_guard lock(link_mutex);
      static_cast<void>(link_->send(peer, {kind, rank_}, bytes_at(text), text.begin));
    }
  }

  // Between hosts

  std::span<const std::byte> bytes_at(Range range) const {
    return {memory(rank_) + range.begin, static_cast<std::size_t>(range.size)};
  }

  Status send(int peer, const Control& control, Range from, Index to) {
    std::unique_lock lock(link_mutex);
    const Status status = link_->send(peer, control, bytes_at(from), to);
    note_link_state();
    lock.unlock();
    return status.ok() ? status : fail(status.message());
  }

  /// Acts on a control message from another host. The caller holds `link_mutex`.
  void handle_control(const Control& control) {
    switch (control.kind) {
      case Control::Kind::signal:
        return raise(mailbox(rank_), control.from, control.signal);
      case Control::Kind::get:  // If the reply fails, the peer's wait reports it.
        return static_cast<void>(link_->send(control.from,
                                             {Control::Kind::signal, rank_, control.signal},
                                             bytes_at(control.wanted), control.reply_to));
      case Control::Kind::leaving:
      case Control::Kind::failing:
        state_of(control.from).presence =
            control.kind == Control::Kind::leaving ? Presence::left : Presence::failed;
    }
  }

  /// Publishes the link's state to threads that do not hold `link_mutex`. The caller must hold it.
  void note_link_state() {
    using tilewright::detail::Phase;
    sending_to_ = link_->sending_to();
    link_tracer_.enter(sending_to_ >= 0 || link_->is_receiving() ? Phase::transfer : Phase::wait);
  }

  /// Waits up to a second for this rank's sends to complete and for the remote ranks to leave, and
  /// then closes the link.
  void close_link() {
    bool peers_are_done = false;
    for (const Wait wait(wait_limits_);
         (!peers_are_done || sending_to_ >= 0) && wait.elapsed() < std::chrono::seconds(1);) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      progress();
      peers_are_done = true;
      for (int peer = 0; peer < size_; ++peer)
        peers_are_done = peers_are_done &&
                         (memory(peer) != nullptr || state_of(peer).presence != Presence::expected);
    }
    const std::lock_guard lock(link_mutex);
    link_->sending_to() < 0 && !link_->is_receiving() ? link_->close(peers_are_done && !failed_)
                                                      : abandon_link();
  }

  /// Deliberately leaks the link and the segment, because unfinished transfers may still touch
  /// them.
  void abandon_link() { new Topology{rank_, size_, {}, segment_, std::move(link_)}; }

  const int rank_;
  const int size_;
  const WaitLimits wait_limits_;
  const unsigned generation_ = tilewright::detail::fork_generation();
  std::shared_ptr<Segment> segment_;
  std::unique_ptr<Link> link_;
  std::vector<Mailbox> mailboxes_;

  tilewright::detail::Tracer link_tracer_;
  std::atomic<int> sending_to_{-1};
  Index gets_ = 0;

  std::once_flag failing_;
  std::atomic<bool> failed_{false};
  Status failure_;
};

}  // namespace tilewright::comm::detail
