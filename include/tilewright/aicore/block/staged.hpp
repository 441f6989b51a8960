#pragma once

#include "tilewright/aicore/arch/core.hpp"

namespace tilewright::aicore {

/// A pipe that fills or empties a staged buffer.
struct Endpoint {
  Core* core;
  Pipe pipe;

  Port port() const { return core->port(pipe); }
};

/// Chooses whether a Staged waits with `Core::wait` or with `Core::unit_wait`.
enum class Handshake : std::uint8_t { flags, unit_flag };

/// A ring of buffers that one pipe fills and other pipes empty, in the same order. For each
/// consumer, a stage has one flag that says it is ready and one that says it is free.
///
/// The endpoints may be in different cores. Call `drain` last, so that no flag is left set.
template <class Stage = Tile>
class Staged {
 public:
  Staged(Endpoint producer, const std::vector<Endpoint>& consumers, std::vector<Stage> stages,
         Handshake handshake = Handshake::flags)
      : producer_(producer), stages_(std::move(stages)), handshake_(handshake) {
    if (stages_.empty()) {
      producer.core->fail("a staged buffer has no stages; it must have at least 1");
      stages_.emplace_back();
    }
    const char* const name = name_of_buffer(stages_.front());
    for (const Endpoint& consumer : consumers) {
      Link& link = links_.emplace_back(Link{consumer});
      for (std::size_t i = 0; i < stages_.size(); ++i) {
        link.ready.push_back(
            producer.core->reserve_flag(producer.pipe, consumer.port(), {name, "ready"}));
        link.free.push_back(
            consumer.core->reserve_flag(consumer.pipe, producer.port(), {name, "free"}));
      }
      if (const int needed = std::max(link.ready.back(), link.free.back()) + 1;
          needed > detail::Flag::ids) {
        producer.core->fail("the stages need ", needed, " flags between ", name_of(producer.pipe),
                            " and ", name_of(consumer.pipe), ", and there are ", detail::Flag::ids);
      }
    }
  }

  /// Makes a ring within one core, and calls `allocate()` for each of its `count` stages.
  template <std::invocable Allocate>
  Staged(Core& core, Pipe producer, Pipe consumer, Index count, const Allocate& allocate,
         Handshake handshake = Handshake::flags)
      : Staged({&core, producer}, {{&core, consumer}}, make_stages(count, allocate), handshake) {}

  /// The producer waits until the next stage is free.
  const Stage& claim() {
    if (claimed_ - reclaimed_ == stages_.size()) reclaim();
    return stages_[next(claimed_)];
  }

  /// The producer says that the oldest claimed stage is ready.
  void publish() {
    const std::size_t stage = next(published_);
    for (const Link& link : links_)
      producer_.core->set(producer_.pipe, link.consumer.port(), link.ready[stage]);
  }

  /// The consumers wait until the next stage is ready.
  const Stage& receive() {
    const std::size_t stage = next(received_);
    for (const Link& link : links_) wait(producer_, link.consumer, link.ready[stage]);
    return stages_[stage];
  }

  /// The consumers say that the oldest received stage is free.
  void release() {
    const std::size_t stage = next(released_);
    for (const Link& link : links_)
      link.consumer.core->set(link.consumer.pipe, producer_.port(), link.free[stage]);
  }

  /// Claims a stage, calls `fill(stage)` to record the operations that fill it, and publishes it.
  void produce(const auto& fill) {
    fill(claim());
    publish();
  }

  /// Receives a stage, calls `use(stage)` to record the operations that read it, and releases it.
  void consume(const auto& use) {
    use(receive());
    release();
  }

  /// The producer waits until every stage is free.
  void drain() {
    while (reclaimed_ < claimed_) reclaim();
  }

 private:
  struct Link {
    Endpoint consumer;
    std::vector<int> ready{};  // Both vectors hold one flag id for each stage.
    std::vector<int> free{};
  };

  /// A huge count is cut to one more than there are flags, which the constructor still refuses.
  static std::vector<Stage> make_stages(Index count, const auto& allocate) {
    std::vector<Stage> stages;
    while (std::ssize(stages) < std::min<Index>(count, detail::Flag::ids + 1))
      stages.push_back(allocate());
    return stages;
  }

  static const char* name_of_buffer(const auto& stage) {
    if constexpr (requires { stage.front(); }) {
      return name_of_buffer(stage.front());
    } else if constexpr (std::derived_from<std::remove_cvref_t<decltype(stage)>, Tile>) {
      return stage.name;
    } else {
      return nullptr;
    }
  }

  std::size_t next(std::size_t& count) const { return count++ % stages_.size(); }

  void reclaim() {
    const std::size_t stage = next(reclaimed_);
    for (const Link& link : links_) wait(link.consumer, producer_, link.free[stage]);
  }

  void wait(const Endpoint& from, const Endpoint& to, int id) const {
    if (handshake_ == Handshake::unit_flag) return to.core->unit_wait(from.pipe, to.pipe, id);
    to.core->wait(from.port(), to.pipe, id);
  }

  Endpoint producer_;
  std::vector<Link> links_;
  std::vector<Stage> stages_;
  Handshake handshake_;
  std::size_t claimed_ = 0;
  std::size_t published_ = 0;
  std::size_t received_ = 0;
  std::size_t released_ = 0;
  std::size_t reclaimed_ = 0;
};

/// Makes all later instructions of `to` wait for all earlier instructions of `from`. It reserves a
/// flag that is never given back.
inline void order_once(const Endpoint& from, const Endpoint& to) {
  const int id = from.core->reserve_flag(from.pipe, to.port());
  from.core->set(from.pipe, to.port(), id);
  to.core->wait(from.port(), to.pipe, id);
}

}  // namespace tilewright::aicore
