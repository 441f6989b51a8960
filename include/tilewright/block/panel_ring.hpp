#pragma once

#include <atomic>
#include <mutex>
#include <span>
#include <thread>

#include "tilewright/block/piece.hpp"
#include "tilewright/core/array.hpp"
#include "tilewright/core/function_ref.hpp"
#include "tilewright/runtime/timeline.hpp"

namespace tilewright::block::detail {

using tilewright::detail::Phase;
using tilewright::detail::Tracer;

/// Which tile of B a panel holds.
struct PanelKey {
  Index group = -1;
  int product = 0;
  Place place;

  friend bool operator==(const PanelKey&, const PanelKey&) = default;
};

/// One buffer of a ring. The workers that hold it share the packing, claiming portions in order.
class PanelSlot {
 public:
  /// Packs a portion of the tile into the buffer that it is given.
  using Pack = FunctionRef<void(std::byte*, Range)>;

  std::byte* memory() const { return memory_; }

  /// Claims and packs whatever is still unclaimed before `end`.
  void pack_up_to(Index end, Pack pack) {
    Index begin = claimed_.load(std::memory_order_relaxed);
    while (begin < end && !claimed_.compare_exchange_weak(begin, end, std::memory_order_relaxed)) {
    }
    if (begin >= end) return;
    // Counted even if a user's copy throws, so that nobody waits for ever.
    const Counted counted{packed_, end - begin};
    pack(memory_, {begin, end - begin});
  }

  /// Returns when all is packed. It waits only for portions that running workers have claimed.
  void complete(Index portion, Pack pack, Tracer tracer) {
    for (Index begin = claimed_; begin < whole_portion; begin = claimed_) {
      pack_up_to(std::min(begin + portion, whole_portion), pack);
    }
    while (packed_.load(std::memory_order_acquire) < whole_portion) {
      tracer.enter(Phase::wait);
      std::this_thread::yield();
    }
  }

 private:
  friend class PanelRing;

  struct Counted {
    std::atomic<Index>& total;
    Index size;
    ~Counted() { total.fetch_add(size, std::memory_order_release); }
  };

  PanelKey key_;
  std::byte* memory_ = nullptr;
  Index holders_ = 0;
  Index last_held_ = 0;
  std::atomic<Index> claimed_{0};
  std::atomic<Index> packed_{0};
};

/// Buffers for packed panels, of one worker or of all. A panel stays until its buffer is the one
/// that has been unused longest, so whoever asks for it meanwhile finds it packed.
class PanelRing {
 public:
  /// `memory` has `panel_bytes` for each slot.
  PanelRing(std::span<PanelSlot> slots, std::byte* memory, Index panel_bytes) : slots_(slots) {
    for (PanelSlot& slot : slots) slot.memory_ = std::exchange(memory, memory + panel_bytes);
  }

  /// Releases `held`, if it is not null, and acquires the slot for `key`. The ring must have as
  /// many slots as can be held at once.
  PanelSlot* exchange(PanelSlot* held, const PanelKey& key) {
    const std::lock_guard lock(mutex_);
    if (held != nullptr) --held->holders_;
    PanelSlot* found = nullptr;
    for (PanelSlot& slot : slots_) {
      if (slot.key_ == key) return hold(slot);
      if (slot.holders_ == 0 && (found == nullptr || slot.last_held_ < found->last_held_)) {
        found = &slot;
      }
    }
    found->key_ = key;
    found->claimed_.store(0, std::memory_order_relaxed);
    found->packed_.store(0, std::memory_order_relaxed);
    return hold(*found);
  }

  void release(PanelSlot* held) {
    if (held == nullptr) return;
    const std::lock_guard lock(mutex_);
    --held->holders_;
  }

 private:
  PanelSlot* hold(PanelSlot& slot) {
    ++slot.holders_;
    slot.last_held_ = ++clock_;
    return &slot;
  }

  std::span<PanelSlot> slots_;
  std::mutex mutex_;
  Index clock_ = 0;
};

/// One worker's hold on a ring: the panel that it multiplies, and perhaps the next.
class PanelHolder {
 public:
  /// In a shared ring, a worker claims an eighth of a panel at a time, so that others can help.
  PanelHolder(PanelRing& ring, bool shared)
      : ring_(ring), portion_(shared ? whole_portion / 8 : whole_portion) {}
  PanelHolder(const PanelHolder&) = delete;
  PanelHolder& operator=(const PanelHolder&) = delete;

  ~PanelHolder() {
    ring_.release(current_);
    ring_.release(next_);
  }

  /// Returns the packed panel (the prepared one, if any), which is valid until the next `take`.
  std::byte* take(const PanelKey& key, PanelSlot::Pack pack, Tracer tracer) {
    if (next_ != nullptr) {
      ring_.release(std::exchange(current_, std::exchange(next_, nullptr)));
    } else {
      current_ = ring_.exchange(current_, key);
    }
    current_->complete(portion_, pack, tracer);
    return current_->memory();
  }

  /// Ensures that the next panel is packed, or being packed, up to `end`.
  void prepare(const PanelKey& key, Index end, PanelSlot::Pack pack) {
    if (next_ == nullptr) next_ = ring_.exchange(nullptr, key);
    next_->pack_up_to(end, pack);
  }

 private:
  PanelRing& ring_;
  Index portion_;
  PanelSlot* current_ = nullptr;
  PanelSlot* next_ = nullptr;
};

}  // namespace tilewright::block::detail
