#pragma once

#include "tilewright/comm/transport.hpp"

namespace tilewright::comm::detail {

/// A ring of stages in symmetric memory, through which all ranks pass rounds of messages. In each
/// round a rank has one message, perhaps empty, for every rank, itself too.
///
/// A neighbour reads its message where the sender laid it; one for another host is put in an inbox
/// there. Each pair of ranks has two flags, which count the rounds that are ready and those that
/// have been read. So a rank may be `stages` rounds ahead of another, and there is no barrier.
///
/// One thread may send while another receives.
class Channel {
 public:
  static constexpr Index stages = 4;
  static constexpr int flags = 2;

  /// A stage has room for `messages` different ones, of `message_bytes` each.
  struct Size {
    Index message_bytes;
    Index messages;

    Index stage_bytes() const { return message_bytes * messages; }
    Index directory_bytes(int ranks) const {
      return round_up(ranks * bytes_of<Index>, cache_line_bytes);
    }
    Index slot_bytes(int ranks) const {
      return directory_bytes(ranks) + stage_bytes() + ranks * message_bytes;
    }
    Index bytes(int ranks) const { return stages * slot_bytes(ranks); }
  };

  /// It has the symmetric memory from `offset` on, and the flags from `first_flag` on.
  Channel(Transport& transport, Size size, Index offset, int first_flag)
      : transport_(transport),
        size_(size),
        offset_(offset),
        ready_(first_flag),
        read_(first_flag + 1) {}

  Index message_bytes() const { return size_.message_bytes; }

  /// The stage for this rank's next round, once everyone has read what it held.
  Result<std::byte*> claim() {
    TILEWRIGHT_TRY(transport_.wait({0, ranks()}, {read_, sent_ - stages + 1}));
    return own_memory() + stage_of(sent_);
  }

  /// Sends each rank the bytes of the stage that `message_for` names. It begins with the next rank,
  /// so that the ranks do not converge on one link.
  Status publish(FunctionRef<Range(int)> message_for) {
    const Index round = sent_++;
    auto* const directory = reinterpret_cast<Index*>(own_memory() + slot_of(round));
    for (int peer = 0; peer < ranks(); ++peer) directory[peer] = message_for(peer).begin;
    return in_turn([&](int peer) {
      const Signal ready{ready_, round + 1};
      if (transport_.memory(peer) != nullptr) return transport_.signal(peer, ready);
      const Range message = message_for(peer);
      return transport_.put(peer, {stage_of(round) + message.begin, message.size},
                            inbox_of(round, transport_.rank()), ready);
    });
  }

  /// Until the oldest round that this rank has not released is here whole.
  Status await() { return transport_.wait({0, ranks()}, {ready_, received_ + 1}); }

  /// Of that round.
  std::byte* message_from(int peer) const {
    std::byte* const theirs = transport_.memory(peer);
    if (theirs == nullptr) return own_memory() + inbox_of(received_, peer);
    const auto* const directory = reinterpret_cast<const Index*>(theirs + slot_of(received_));
    return theirs + stage_of(received_) + directory[transport_.rank()];
  }

  /// A round may be released unread.
  Status release() {
    ++received_;
    return in_turn([&](int peer) { return transport_.signal(peer, {read_, received_}); });
  }

 private:
  int ranks() const { return transport_.size(); }
  std::byte* own_memory() const { return transport_.memory(transport_.rank()); }
  Index slot_of(Index round) const { return offset_ + round % stages * size_.slot_bytes(ranks()); }
  Index stage_of(Index round) const { return slot_of(round) + size_.directory_bytes(ranks()); }

  Index inbox_of(Index round, int from) const {
    return stage_of(round) + size_.stage_bytes() + from * size_.message_bytes;
  }

  template <class Function>
  Status in_turn(const Function& function) const {
    for (int turn = 1; turn <= ranks(); ++turn)
      TILEWRIGHT_TRY(function((transport_.rank() + turn) % ranks()));
    return {};
  }

  Transport& transport_;
  Size size_;
  Index offset_;
  int ready_;
  int read_;
  Index sent_ = 0;
  Index received_ = 0;
};

}  // namespace tilewright::comm::detail
