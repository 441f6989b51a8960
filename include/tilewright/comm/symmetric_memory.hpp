#pragma once

#include "tilewright/comm/transport.hpp"

namespace tilewright::comm {

/// The memory and flags that a team provides for the user's own protocols. Every rank has the same
/// number of bytes, and keeps `flag_count` flags for each rank. All start as 0.
///
/// Within a host, the operations are loads and stores. Between hosts, they advance only while a
/// rank waits or calls `progress`. Any thread may use this object, which must not outlive the team.
class SymmetricMemory {
 public:
  static constexpr int flag_count = 8;

  /// Users get this object from `Team::symmetric`.
  SymmetricMemory(detail::Transport& transport, Index bytes)
      : transport_(&transport), bytes_(bytes) {}

  Index bytes() const { return bytes_; }

  /// Returns that rank's memory, or null if the rank is on another host or is not in the team.
  std::byte* of(int rank) const {
    return check(rank, {}, 0, 0).ok() ? transport_->memory(rank) : nullptr;
  }

  /// Copies bytes from this rank's memory to the peer's, and then signals the peer. The source must
  /// not change until `flush` returns or the peer has answered.
  Status put(int peer, Range from, Index to, Signal then) const {
    TILEWRIGHT_TRY(check(peer, from, to, then.flag));
    return transport_->put(peer, from, to, then);
  }

  /// Copies bytes from the peer's memory to this rank's. Only one thread may call it at a time.
  Status get(int peer, Range from, Index to) const {
    TILEWRIGHT_TRY(check(peer, from, to, 0));
    return transport_->get(peer, from, to);
  }

  /// Sets a flag at the peer. Once the peer has waited for it, the peer sees this rank's earlier
  /// writes.
  Status signal(int peer, Signal signal) const { return put(peer, {}, 0, signal); }

  /// Waits until each of `peers` has set the flag to at least that value.
  Status wait(Range peers, Signal least) const {
    if (peers.size == 0) return {};
    TILEWRIGHT_TRY(check(peers.begin, {}, 0, least.flag));
    TILEWRIGHT_TRY(check(peers.end() - 1, {}, 0, least.flag));
    return transport_->wait(peers, least);
  }

  /// Waits until this rank's puts have been sent, so that their sources may be reused.
  Status flush() const { return transport_->flush(); }

  /// Advances the transfers between hosts, without blocking.
  void progress() const { transport_->progress(); }

 private:
  Status check(Index peer, Range from, Index to, int flag) const {
    if (peer < 0 || peer >= transport_->size())
      return invalid_value("the peer is ", peer, "; it must be from 0 to ", transport_->size() - 1);
    if (flag < 0 || flag >= flag_count)
      return invalid_value("the flag is ", flag, "; it must be from 0 to ", flag_count - 1);
    if (std::min({from.begin, from.size, to}) >= 0 &&
        std::max(from.begin, to) <= bytes_ - from.size)
      return {};
    return invalid_value(from.size, " bytes are to go from ", from.begin, " to ", to,
                         "; they must lie within the team's ", bytes_, " spare bytes");
  }

  detail::Transport* transport_;
  Index bytes_;
};

}  // namespace tilewright::comm
