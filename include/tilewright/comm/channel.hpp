#pragma once

#include "tilewright/comm/transport.hpp"

namespace tilewright::comm::detail {

/// A ring of buffers, called stages, through which all ranks exchange rounds of messages. In each
/// round, a rank has one message for every rank including itself. A message may be empty.
///
/// A rank on the same host reads its message in the sender's stage. A message for another host is
/// copied to an inbox there. Each pair of ranks has two flags, which count the rounds that are
/// ready and the rounds that have been read. A rank may therefore run `stages` rounds ahead of
/// another, and no barrier is needed.
///
/// One thread may send while another receives.
class Channel {
 public:
  static constexpr Index stages = 4;
  static constexpr int flags = 2;

  /// A stage holds `messages` distinct messages of `message_bytes` each. A slot of the ring
  /// consists of a directory with the offset of each rank's message, a stage, and an inbox for each
  /// rank.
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

  /// The channel uses the symmetric memory from `offset` on, and the flags from `first_flag` on.
  Channel(Transport& transport, Size size, Index offset, int first_flag)
      : transport_(transport),
        size_(size),
        offset_(offset),
        ready_(first_flag),
        read_(first_flag + 1) {}

  Index message_bytes() const { return size_.message_bytes; }

  /// Waits until all ranks have read the oldest stage, and returns it for this rank's next round.
  Result<std::byte*> claim() {
    TILEWRIGHT_TRY(transport_.wait({0, ranks()}, {read_, sent_ - stages + 1}));
    return own_memory() + stage_of(sent_);
  }

  /// Sends each rank the bytes of the claimed stage that `message_for(rank)` selects.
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

  /// Waits until every message of the oldest unreleased round has arrived.
  Status await() { return transport_.wait({0, ranks()}, {ready_, received_ + 1}); }

  /// Returns a peer's message in the round that `await` has waited for.
  std::byte* message_from(int peer) const {
    std::byte* const theirs = transport_.memory(peer);
    if (theirs == nullptr) return own_memory() + inbox_of(received_, peer);
    const auto* const directory = reinterpret_cast<const Index*>(theirs + slot_of(received_));
    return theirs + stage_of(received_) + directory[transport_.rank()];
  }

  /// Lets the senders reuse the oldest round's stages. The round need not have been read.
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

  /// Calls `function` for every rank. It begins with the next rank, so that the ranks do not all
  /// send to the same one at once.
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
