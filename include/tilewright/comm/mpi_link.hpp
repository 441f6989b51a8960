#pragma once

#include <cstring>
#include <list>
#include <vector>

#include "tilewright/comm/link.hpp"
#include "tilewright/comm/mpi_library.hpp"

namespace tilewright::comm::detail {

/// A Link over MPI's sends and receives, on a communicator of its own. Its one-sided calls would
/// have to block to learn that a put is done.
///
/// Each notice is a letter, which says where its data goes. A little data is enclosed; more follows
/// in bursts, which are received in place.
class MpiLink final : public Link {
  using Handle = MpiLibrary::Handle;

 public:
  MpiLink(const MpiLibrary& mpi, Handle communicator) : mpi_(mpi), communicator_(communicator) {}

  Status send(int peer, const Notice& notice, std::span<const std::byte> data,
              Index offset) override {
    TILEWRIGHT_TRY(mpi_.check_not_ended());
    const Head head{notice, {offset, std::ssize(data)}};
    Transfer& sent = outgoing_.emplace_back(Transfer{peer, head});
    const auto start = [&](const std::byte* first, Index bytes, int tag) {
      return mpi_.check(mpi_.isend(first, static_cast<int>(bytes), mpi_.byte, peer, tag,
                                   communicator_, &sent.requests.emplace_back()));
    };
    sent.letter.resize(sizeof head);
    std::memcpy(sent.letter.data(), &head, sizeof head);
    if (head.encloses()) sent.letter.insert(sent.letter.end(), data.begin(), data.end());
    TILEWRIGHT_TRY(start(sent.letter.data(), std::ssize(sent.letter), letter_tag));
    return for_each_burst(
        head, [&](Range burst) { return start(data.data() + burst.begin, burst.size, burst_tag); });
  }

  Status poll(std::byte* memory, FunctionRef<void(const Notice&)> deliver) override {
    TILEWRIGHT_TRY(mpi_.check_not_ended());
    TILEWRIGHT_TRY(open_letters(memory));
    TILEWRIGHT_TRY(retire(incoming_, [&](const Transfer& arrived) {
      if (!arrived.letter.empty())
        std::memcpy(memory + arrived.head.data.begin, arrived.letter.data(), arrived.letter.size());
      deliver(arrived.head.notice);
    }));
    return retire(outgoing_, [](const Transfer&) {});
  }

  int sending_to() const override { return outgoing_.empty() ? -1 : outgoing_.front().peer; }
  bool is_receiving() const override { return !incoming_.empty(); }
  bool serves_any_thread() const override { return any_thread_; }

  void close(bool silent) override {
    if (mpi_.has_ended()) return;
    if (awaited_ != 0) mpi_.cancel(&awaited_);
    while (awaited_ != 0 && mpi_.test(awaited_).ok()) continue;  // Cancelling a receive is local.
    if (silent) mpi_.comm_free(&communicator_);
  }

 private:
  static constexpr int letter_tag = 0;
  static constexpr int burst_tag = 1;
  static constexpr Index most_enclosed = Index{16} << 10;
  static constexpr Index burst_bytes = Index{1} << 30;  ///< MPI's counts are ints.

  struct Head {
    Notice notice;
    Range data;

    bool encloses() const { return data.size <= most_enclosed; }
  };

  struct Transfer {
    int peer;
    Head head;
    std::vector<std::byte> letter{};  ///< If it is incoming, only what was enclosed.
    std::vector<Handle> requests{};
  };

  template <class Function>
  static Status for_each_burst(const Head& head, const Function& function) {
    for (Index first = 0; !head.encloses() && first < head.data.size; first += burst_bytes)
      TILEWRIGHT_TRY(function(Range{0, head.data.size}.part(first, burst_bytes)));
    return {};
  }

  Status open_letters(std::byte* memory) {
    for (;;) {
      if (awaited_ == 0) {
        TILEWRIGHT_TRY(
            mpi_.check(mpi_.irecv(letter_.data(), static_cast<int>(letter_.size()), mpi_.byte,
                                  mpi_.any_source, letter_tag, communicator_, &awaited_)));
      }
      TILEWRIGHT_TRY(mpi_.test(awaited_));
      if (awaited_ != 0) return {};

      Head head{};
      std::memcpy(&head, letter_.data(), sizeof head);
      Transfer& coming = incoming_.emplace_back(Transfer{head.notice.from, head});
      if (head.encloses())
        coming.letter.assign(&letter_[sizeof head], &letter_[sizeof head] + head.data.size);
      TILEWRIGHT_TRY(for_each_burst(head, [&](Range burst) {
        return mpi_.check(mpi_.irecv(memory + head.data.begin + burst.begin,
                                     static_cast<int>(burst.size), mpi_.byte, coming.peer,
                                     burst_tag, communicator_, &coming.requests.emplace_back()));
      }));
    }
  }

  /// Finishes and drops the transfers that are done, but none before an earlier one of its peer's.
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
  Handle awaited_ = 0;
  std::array<std::byte, sizeof(Head) + most_enclosed> letter_{};
  std::list<Transfer> outgoing_;
  std::list<Transfer> incoming_;
};

}  // namespace tilewright::comm::detail
