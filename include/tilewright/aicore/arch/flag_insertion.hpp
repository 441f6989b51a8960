#pragma once

#include "tilewright/aicore/arch/ordering.hpp"

namespace tilewright::aicore::detail {

/// Sets each flag right after the earlier operation, and waits for it right before the later one.
class FlagInserter final : public Ordering {
 public:
  FlagInserter(Recorder& recorder, int group, bool unit_flag)
      : Ordering(recorder, group), unit_flag_(unit_flag) {}

 private:
  /// A set or a wait, which goes before step `slot / 2` if `slot` is even, and otherwise after it.
  struct Placed {
    std::size_t slot;
    Port port;
    Kind kind;
    Flag flag;
  };

  /// The flags from one pipe to another.
  struct Channel {
    struct Wait {
      std::uint32_t position;  // That of the step after it.
      std::size_t slot;
    };

    std::vector<Wait> waits;
    std::size_t acknowledged = 0;  // The setter knows that this many waits have passed.
    std::size_t last_asked = 0;    // This set was the last to need an acknowledgement.
  };

  void order(std::span<Event> needed, Port to) override {
    for (Event& earlier : needed) {
      if (are_siblings(earlier.port, to)) earlier = relay(earlier);
    }
    for (const Event& earlier : needed) add_flag(earlier, to);
  }

  /// No flag joins two vector cores, so the cube's FIX passes the news on.
  Event relay(const Event& earlier) {
    const Port fix{cube_, Pipe::fix};
    add_flag(earlier, fix);
    return add_step(fix, std::nullopt);
  }

  /// Makes the next step of `to` wait for an earlier one.
  void add_flag(const Event& earlier, Port to) {
    if (clock_of(to).knows(earlier)) return;
    const Port from = earlier.port;
    Channel& channel = nth(channels_, channel_index(from, to));

    // A flag between cores counts its sets, so it needs only one id.
    const bool is_near = from.core == to.core;
    const Flag flag{from, to,
                    is_near ? static_cast<int>(channel.waits.size() % acknowledgement) : 0};
    const std::size_t source = step_with_room(earlier, flag, channel);
    const bool is_unit = unit_flag_ && is_near && std::min(from.pipe, to.pipe) == Pipe::cube &&
                         std::max(from.pipe, to.pipe) == Pipe::fix;
    placed_.push_back({2 * source + 1, from, Kind::set, flag});
    placed_.push_back({2 * steps_.size(), to, is_unit ? Kind::unit_wait : Kind::wait, flag});
    channel.waits.push_back({next_on(to).position, placed_.back().slot});
    clock_of(to).join(steps_[source].clock);
  }

  /// Returns the first step, from `earlier` on, that knows that the flag has room for another set.
  /// If there is none, it adds one that waits to be told so.
  std::size_t step_with_room(const Event& earlier, const Flag& flag, Channel& channel) {
    const auto steps = std::span(steps_of(flag.from)).subspan(earlier.position);
    const std::size_t number = channel.waits.size();
    const auto room = static_cast<std::size_t>(flag.depth() > 1 ? flag.depth() : acknowledgement);
    if (number < room + channel.acknowledged) return steps.front();
    const auto knowing = std::ranges::partition_point(steps, [&](std::size_t step) {
      return !steps_[step].clock.knows({flag.to, channel.waits[number - room].position});
    });
    if (knowing != steps.end()) return *knowing;

    // The acknowledgement follows the wait that made room, or a later one that shows that the last
    // acknowledgement has been consumed.
    const std::size_t wait = std::max(number - room, std::exchange(channel.last_asked, number));
    const Flag back{flag.to, flag.from, acknowledgement};
    placed_.push_back({channel.waits[wait].slot, flag.to, Kind::set, back});
    placed_.push_back({2 * steps_.size(), flag.from, Kind::wait, back});
    channel.acknowledged = wait + 1;
    add_step(flag.from, std::nullopt);
    return steps_.size() - 1;
  }

  void write_instructions() override {
    std::ranges::stable_sort(placed_, {}, &Placed::slot);
    auto next = placed_.begin();
    const auto write_flags = [&](std::size_t slot) {
      for (; next != placed_.end() && next->slot == slot; ++next)
        recorder_.add(next->port, next->kind, next->flag);
    };
    for (std::size_t i = 0; i < steps_.size(); ++i) {
      write_flags(2 * i);
      const Step& step = steps_[i];
      if (step.instruction) nth(listing_.cores, step.port.core).push_back(*step.instruction);
      write_flags(2 * i + 1);
    }
  }

  bool unit_flag_;
  std::vector<Placed> placed_;
  std::array<Channel, std::size_t{pipes_in_a_group} * pipes_in_a_group> channels_;
};

}  // namespace tilewright::aicore::detail
