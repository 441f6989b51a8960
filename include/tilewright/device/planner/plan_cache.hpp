#pragma once

#include <atomic>

#include "tilewright/device/planner/planner.hpp"

namespace tilewright::detail {

/// The planner's recent decisions for one composition. It has a fixed size and never allocates.
///
/// A thread that finds an entry in use plans afresh. So no thread ever waits, even in the child of
/// a fork.
class PlanCache {
 public:
  static constexpr std::size_t capacity = 1024;

  struct Key {
    block::Workload work;
    Isa isa;
    int threads;
    int most_workers;
    Forced forced;
    Index tuning;

    friend bool operator==(const Key&, const Key&) = default;
  };

  /// Returns the cached decision, or calls `decide`, which must depend on `key` alone. A failure is
  /// not cached.
  template <class Decide>
  Result<Candidate> get(const Key& key, const Decide& decide) {
    const std::size_t first = position_of(key);
    for (std::size_t way = 0; way < ways; ++way) {
      Entry& entry = entries_[(first + way) % capacity];
      if (const Use use(entry); use.granted && entry.held && entry.held->first == key)
        return entry.held->second;
    }

    Result<Candidate> decided = decide();
    if (decided.ok()) keep(first, key, *decided);
    return decided;
  }

 private:
  struct Entry {
    std::atomic_flag in_use;
    std::optional<std::pair<Key, Candidate>> held;
  };

  struct Use {
    explicit Use(Entry& entry)
        : flag(entry.in_use), granted(!flag.test_and_set(std::memory_order_acquire)) {}
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;

    ~Use() {
      if (granted) flag.clear(std::memory_order_release);
    }

    std::atomic_flag& flag;
    bool granted;
  };

  /// A key may be in any of this many entries, so that shapes which alternate do not evict each
  /// other.
  static constexpr std::size_t ways = 8;

  /// Stores a decision in an empty way, or else evicts the ways in rotation.
  void keep(std::size_t first, const Key& key, const Candidate& candidate) {
    for (std::size_t way = 0; way <= ways; ++way) {
      Entry& entry = entries_[(first + (way < ways ? way : evictions_++ % ways)) % capacity];
      if (const Use use(entry); use.granted && (!entry.held || way == ways)) {
        entry.held.emplace(key, candidate);
        return;
      }
    }
  }

  static std::size_t position_of(const Key& key) {
    const block::Workload& work = key.work;
    const auto kind = [](const block::OperandForm& form) {
      return static_cast<Index>(form.dtype) * 4 + static_cast<Index>(form.storage);
    };
    const Index flags = (kind(work.a) * 64 + kind(work.b)) * 8 + work.products * 2 +
                        static_cast<Index>(work.output_holds_sums);
    const Index parts = (key.most_workers * 64 + key.forced.pipeline) * 64 + key.forced.schedule;
    const GemmShape block = key.forced.block.value_or(GemmShape{});
    std::uint64_t hash = 0;
    for (const Index field : {work.shape.m, work.shape.n, work.shape.k, work.batches, flags, parts,
                              block.m ^ block.n ^ block.k ^ key.tuning}) {
      hash = (std::rotl(hash, 23) ^ static_cast<std::uint64_t>(field)) * 0x9e3779b97f4a7c15;
    }
    return (hash >> 40) % capacity;
  }

  std::array<Entry, capacity> entries_{};
  std::atomic<std::size_t> evictions_{0};
};

}  // namespace tilewright::detail
