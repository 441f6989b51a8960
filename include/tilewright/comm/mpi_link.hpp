#pragma once

#include <cstring>
#include <list>
#include <vector>

#include "tilewright/comm/link.hpp"
#include "tilewright/comm/mpi_library.hpp"

namespace tilewright::comm::detail {

/// A Link that uses MPI's sends and receives, on a communicator of its own. MPI's one-sided calls
/// are not used, because they would have to block to learn that a put has completed.
///
/// Each control message travels in a packet, whose header says where the data goes. Small data is
/// inline in the packet. Larger data follows in chunks, which are received in place.
class MpiLink final : public Link {
  using Handle = MpiLibrary::Handle;

 public:
  MpiLink(const MpiLibrary& mpi, Handle communicator) : mpi_(mpi), communicator_(communicator) {}

  Status send(int peer, const Control& control, std::span<const std::byte> data,
              Index offset) override {
    TILEWRIGHT_TRY(mpi_.check_not_ended());
    const Header header{control, {offset, std::ssize(data)}};
    Transfer& sent = outgoing_.emplace_back(Transfer{peer, header});
    const auto start = [&](const std::byte* first, Index bytes, int tag) {
      return mpi_.check(mpi_.isend(first, static_cast<int>(bytes), mpi_.byte, peer, tag,
                                   communicator_, &sent.requests.emplace_back()));
    };
    sent.packet.resize(sizeof header);
    std::memcpy(sent.packet.data(), &header, sizeof header);
    if (header.is_inline()) sent.packet.insert(sent.packet.end(), data.begin(), data.end());
    TILEWRIGHT_TRY(start(sent.packet.data(), std::ssize(sent.packet), packet_tag));
    return for_each_chunk(header, [&](Range chunk) {
      return start(data.data() + chunk.begin, chunk.size, chunk_tag);
    });
  }

  Status poll(std::byte* memory, FunctionRef<void(const Control&)> deliver) override {
    TILEWRIGHT_TRY(mpi_.check_not_ended());
    TILEWRIGHT_TRY(receive_packets(memory));
    TILEWRIGHT_TRY(retire(incoming_, [&](const Transfer& arrived) {
      if (!arrived.packet.empty())
        std::memcpy(memory + arrived.header.data.begin, arrived.packet.data(),
                    arrived.packet.size());
      deliver(arrived.header.control);
    }));
    return retire(outgoing_, [](const Transfer&) {});
  }

  int sending_to() const override { return outgoing_.empty() ? -1 : outgoing_.front().peer; }
  bool is_receiving() const override { return !incoming_.empty(); }
  bool serves_any_thread() const override { return any_thread_; }

  void close(bool peers_are_done) override {
    if (mpi_.has_ended()) return;
    if (receive_request_ != 0) mpi_.cancel(&receive_request_);
    // This loop ends, because cancelling a receive needs nothing from other ranks.
    while (receive_request_ != 0 && mpi_.test(receive_request_).ok()) continue;
    if (peers_are_done) mpi_.comm_free(&communicator_);
  }

 private:
  static constexpr int packet_tag = 0;
  static constexpr int chunk_tag = 1;
  static constexpr Index max_inline_bytes = Index{16} << 10;
  static constexpr Index chunk_bytes = Index{1} << 30;  ///< MPI's counts must fit in an int.

  /// The start of a packet. `data` is the destination in the receiver's memory.
  struct Header {
    Control control;
    Range data;

    bool is_inline() const { return data.size <= max_inline_bytes; }
  };

  /// A send or a receive that is under way.
  struct Transfer {
    int peer;
    Header header;
    std::vector<std::byte> packet{};  ///< For a receive, this holds only the inline data.
    std::vector<Handle> requests{};
  };

  template <class Function>
  static Status for_each_chunk(const Header& header, const Function& function) {
    for (Index first = 0; !header.is_inline() && first < header.data.size; first += chunk_bytes)
      TILEWRIGHT_TRY(function(Range{0, header.data.size}.part(first, chunk_bytes)));
    return {};
  }

  /// Takes every packet that has arrived, and posts the receives for its chunks.
  Status receive_packets(std::byte* memory) {
    for (;;) {
      if (receive_request_ == 0) {
        TILEWRIGHT_TRY(
            mpi_.check(mpi_.irecv(packet_.data(), static_cast<int>(packet_.size()), mpi_.byte,
                                  mpi_.any_source, packet_tag, communicator_, &receive_request_)));
      }
      TILEWRIGHT_TRY(mpi_.test(receive_request_));
      if (receive_request_ != 0) return {};

      Header header{};
      std::memcpy(&header, packet_.data(), sizeof header);
      Transfer& coming = incoming_.emplace_back(Transfer{header.control.from, header});
      if (header.is_inline())
        coming.packet.assign(&packet_[sizeof header], &packet_[sizeof header] + header.data.size);
      TILEWRIGHT_TRY(for_each_chunk(header, [&](Range chunk) {
        return mpi_.check(mpi_.irecv(memory + header.data.begin + chunk.begin,
                                     static_cast<int>(chunk.size), mpi_.byte, coming.peer,
                                     chunk_tag, communicator_, &coming.requests.emplace_back()));
      }));
    }
  }

  /// Calls `finish` for each completed transfer and removes it. Each peer's transfers finish in the
  /// order in which they began.
  Status retire(std::list<Transfer>& transfers, FunctionRef<void(const Transfer&)> finish) {
    std::vector<int> unfinished;
    for (auto transfer = transfers.begin(); transfer != transfers.end();) {
      bool done = std::ranges::find(unfinished, transfer->peer) == unfinished.end();
      for (auto request = transfer->requests.begin(); done && request != transfer->requests.end();
           ++request) {
        TILEWRIGHT_TRY(mpi_.test(*request));
        done = *request == 0;
      }
      if (done) {
        finish(*transfer);
        transfer = transfers.erase(transfer);
      } else {
        unfinished.push_back(transfer->peer);
        ++transfer;
      }
    }
    return {};
  }

  MpiLibrary mpi_;
  Handle communicator_;
  bool any_thread_ = mpi_.serves_any_thread();
  Handle receive_request_ = 0;
  std::array<std::byte, sizeof(Header) + max_inline_bytes> packet_{};
  std::list<Transfer> outgoing_;
  std::list<Transfer> incoming_;
};

}  // namespace tilewright::comm::detail
