#pragma once

#include <deque>
#include <queue>

#include "tilewright/aicore/arch/bus.hpp"
#include "tilewright/aicore/arch/report.hpp"

namespace tilewright::aicore::detail {

/// Times all transfers between GM and the cores, in cycles. One within a card uses that card's
/// memory. One between cards is bound by its link, which is far slower than either memory.
class MemorySystem {
 public:
  explicit MemorySystem(const Listing& listing) : listing_(listing) {}

  double now() const { return now_; }

  void count_bytes(Report& report) const {
    for (const Bus& bus : buses_) {
      report.bytes_read += bus.bytes_read;
      report.bytes_from_gm += bus.bytes_from_gm;
      report.bytes_on_links += bus.bytes_on_link;
    }
  }

  /// Queues a transfer by a core of `card`. `finish_one` returns its ticket when it ends.
  void request(Transfer transfer, int card) {
    const int owner = nth(listing_.arrays, transfer.access->array).card;
    const auto [from, to] =
        transfer.access->writes ? std::pair(card, owner) : std::pair(owner, card);
    Bus*& bus = nth(by_cards_, from * Links::most_cards + to);
    if (bus == nullptr) bus = &buses_.emplace_back(listing_, from != to);
    const Chip& chip = listing_.chip;
    if (from != to) transfer.begin += chip.cycles_in(chip.links.latency_microseconds);
    transfer.begin = std::max(transfer.begin, now_);
    waiting_.push({transfer, bus});
  }

  /// Advances time until a transfer ends, and returns its ticket. Returns nothing if there are no
  /// transfers.
  std::optional<int> finish_one() {
    while (flows_ > 0 || !waiting_.empty()) {
      Bus& first = *std::ranges::min_element(buses_, {}, &Bus::next_end);
      if (flows_ > 0 && (waiting_.empty() || first.next_end() <= waiting_.top().begin)) {
        now_ = first.next_end();
        --flows_;
        return first.finish();
      }
      now_ = waiting_.top().begin;
      waiting_.top().bus->start(waiting_.top());
      waiting_.pop();
      ++flows_;
    }
    return std::nullopt;
  }

 private:
  struct Waiting : Transfer {
    Bus* bus;

    bool operator>(const Waiting& other) const {
      return std::pair(begin, ticket) > std::pair(other.begin, other.ticket);
    }
  };

  const Listing& listing_;
  std::deque<Bus> buses_;
  std::array<Bus*, Links::most_cards * Links::most_cards> by_cards_{};
  std::priority_queue<Waiting, std::vector<Waiting>, std::greater<>> waiting_;
  Index flows_ = 0;
  double now_ = 0;
};

}  // namespace tilewright::aicore::detail
