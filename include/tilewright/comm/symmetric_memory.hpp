#pragma once

#include "tilewright/comm/transport.hpp"

namespace tilewright::comm {

/// The memory and flags that a team has for its user's own protocols. Every rank has the same
/// number of bytes, and keeps `flag_count` flags for each rank. All begin as 0.
///
/// Within a host these are loads and stores; between hosts they move while a rank waits or calls
/// `progress`. Any thread may call it. It borrows the team.
class SymmetricMemory {
 public:
  static constexpr int flag_count = 8;

  /// Use `Team::symmetric`.
  SymmetricMemory(detail::Transport& transport, Index bytes)
      : transport_(&transport), bytes_(bytes) {}

  Index bytes() const { return bytes_; }

  /// Null if that rank is on another host, or is none of the team's.
  std::byte* of(int rank) const {
    return check(rank, {}, 0, 0).ok() ? transport_->memory(rank) : nullptr;
  }

  /// Copies bytes of this rank's memory to the peer's, and then signals. They must stay as they are
  /// until `flush`, or until the peer has answered.
  Status put(int peer, Range from, Index to, Signal then) const {
    TILEWRIGHT_TRY(check(peer, from, to, then.flag));
    return transport_->put(peer, from, to, then);
  }

  /// Copies bytes of the peer's memory to this rank's. One thread may do so at a time.
  Status get(int peer, Range from, Index to) const {
    TILEWRIGHT_TRY(check(peer, from, to, 0));
    return transport_->get(peer, from, to);
  }

  /// What this rank wrote before is visible to a peer that has waited for it.
  Status signal(int peer, Signal signal) const { return put(peer, {}, 0, signal); }

  /// Until each of `peers` has signalled at least that value.
  Status wait(Range peers, Signal least) const {
    if (peers.size == 0) return {};
    TILEWRIGHT_TRY(check(peers.begin, {}, 0, least.flag));
    TILEWRIGHT_TRY(check(peers.end() - 1, {}, 0, least.flag));
    return transport_->wait(peers, least);
  }

  /// Until this rank's puts need nothing more of it.
  Status flush() const { return transport_->flush(); }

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
