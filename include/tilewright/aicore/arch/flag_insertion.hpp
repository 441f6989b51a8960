#pragma once

#include "tilewright/aicore/arch/hazards.hpp"
#include "tilewright/aicore/arch/recorder.hpp"

namespace tilewright::aicore::detail {

/// Adds flags to the instructions of one group, so that two operations that touch the same memory
/// run in the order in which they were recorded.
///
/// A flag is set right after the earlier operation, and waited for right before the later one. None
/// is added if other flags imply it. Here an Event's position counts its own pipe's steps.
class FlagInserter {
  using Kind = Instruction::Kind;

 public:
  FlagInserter(Recorder& recorder, int group, bool unit_flag)
      : recorder_(recorder),
        listing_(recorder.listing()),
        cube_(group * cores_in_a_group),
        unit_flag_(unit_flag),
        log_(listing_, {cube_, cores_in_a_group}) {}

  void run() {
    std::vector<std::pair<int, Instruction>> all;
    for (int core = cube_; core < cube_ + cores_in_a_group; ++core) {
      for (const Instruction& one : std::exchange(nth(listing_.cores, core), {}))
        all.emplace_back(core, one);
    }
    std::ranges::stable_sort(all, {}, [&](const auto& one) { return place_of(one.second); });
    for (const auto& [core, instruction] : all) {
      if (instruction.kind == Kind::operation) {
        add_operation({core, instruction.pipe}, instruction);
      } else if (instruction.kind != Kind::barrier) {
        return recorder_.fail("insert_flags is given a program that has flags already");
      } else if (core == cube_ + 1) {
        add_barrier(instruction);
      }
    }
    write_instructions();
  }

 private:
  /// An instruction, or only a place for flags.
  struct Step {
    Port port;
    std::optional<Instruction> instruction;
    Clock clock;
  };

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

  /// The accesses to some arrays, and the last barrier that ordered them.
  struct Fence {
    Clock touched;
    std::optional<Event> barrier;
  };

  static constexpr int acknowledgement = Flag::ids - 1;

  std::pair<std::size_t, std::size_t> place_of(const Instruction& instruction) const {
    if (instruction.kind != Kind::barrier) return {2 * std::size_t{instruction.number} + 1, 0};
    return {2 * listing_.barriers[instruction.number].operations_before, instruction.number};
  }

  Clock& clock_of(Port port) { return nth(clocks_, pipe_index(port)); }
  std::vector<std::size_t>& steps_of(Port port) { return nth(by_pipe_, pipe_index(port)); }
  Event next_on(Port port) { return {port, static_cast<std::uint32_t>(steps_of(port).size())}; }

  static void note(Clock& clock, const Event& event) {
    std::uint32_t& done = nth(clock.done, pipe_index(event.port));
    done = std::max(done, event.position + 1);
  }

  void for_each_port(const auto& function) const {
    for (int core = cube_; core < cube_ + cores_in_a_group; ++core) {
      for (const Pipe pipe : all_pipes) {
        if (pipe_index({core, pipe}) >= 0) function(Port{core, pipe});
      }
    }
  }

  void add_operation(Port port, const Instruction& instruction) {
    const RecordedOperation& operation = listing_.operations[instruction.number];
    const Event event = next_on(port);
    std::vector<Event>& needed = needed_;
    needed.clear();
    const auto need = [&](const Event& earlier) {
      if (earlier.port != port && !clock_of(port).knows(earlier)) needed.push_back(earlier);
    };
    const auto conflict = [&](const Use& /*use*/, const Use& earlier) { need(earlier.event); };
    for (std::uint32_t i = 0; i < operation.locals; ++i)
      log_.add(listing_.local_accesses[operation.first_local + i], operation.name, event, conflict);
    if (operation.global >= 0) {
      const GlobalAccess& access = nth(listing_.global_accesses, operation.global);
      log_.add(access, operation.name, event, conflict);
      if (nth(listing_.arrays, access.array).written) {
        for (Fence* fence : {&fences_[access.array], &all_arrays_}) {
          note(fence->touched, event);
          if (fence->barrier) need(*fence->barrier);
        }
      }
    }
    // The latest step comes first, as it may imply the others.
    std::ranges::sort(needed, std::greater(),
                      [&](const Event& one) { return steps_of(one.port)[one.position]; });
    for (Event& earlier : needed) {
      const bool is_sibling =
          earlier.port.core != port.core && port.core != cube_ && earlier.port.core != cube_;
      if (is_sibling) earlier = relay(earlier);
    }
    for (const Event& earlier : needed) order(earlier, port);
    add_step(port, instruction);
  }

  /// No flag joins two vector cores, so the cube's FIX passes the news on.
  Event relay(const Event& earlier) {
    const Port fix{cube_, Pipe::fix};
    order(earlier, fix);
    return add_step(fix, std::nullopt);
  }

  /// Adds the barrier of both vector cores. The first of them waits for the cube core too.
  void add_barrier(const Instruction& instruction) {
    std::vector<Fence*> fences{&all_arrays_};
    if (const auto& arrays = listing_.barriers[instruction.number].arrays) {
      fences.clear();
      for (const int array : *arrays) fences.push_back(&fences_[array]);
    }
    Clock touched;
    for (const Fence* fence : fences) touched.join(fence->touched);
    Clock known;
    for (const int core : {cube_ + 2, cube_ + 1}) {
      const Port scalar{core, Pipe::scalar};
      for_each_port([&](Port port) {
        const std::uint32_t done = nth(touched.done, pipe_index(port));
        if (done > 0 && std::max(port.core, cube_ + 1) == core) order({port, done - 1}, scalar);
      });
      const Event event = add_step(scalar, instruction);
      known.join(clock_of(scalar));
      for (Fence* fence : fences) fence->barrier = event;
    }
    steps_.back().clock = known;
    for_each_port([&](Port port) {
      if (port.core != cube_) clock_of(port).join(known);
    });
  }

  Event add_step(Port port, std::optional<Instruction> instruction) {
    const Event event = next_on(port);
    note(clock_of(port), event);
    steps_of(port).push_back(steps_.size());
    steps_.push_back({port, instruction, clock_of(port)});
    return event;
  }

  /// Makes the next step of `to` wait for an earlier one.
  void order(const Event& earlier, Port to) {
    if (clock_of(to).knows(earlier)) return;
    const Port from = earlier.port;
    Channel& channel = nth(channels_, pipe_index(from) * pipes_in_a_group + pipe_index(to));

    // A flag within a core holds one set, so the ids take turns. One between cores counts its sets.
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

  void write_instructions() {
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

  Recorder& recorder_;
  Listing& listing_;
  int cube_;
  bool unit_flag_;
  AccessLog log_;
  std::vector<Step> steps_;
  std::vector<Placed> placed_;
  std::vector<Event> needed_;
  std::array<std::vector<std::size_t>, pipes_in_a_group> by_pipe_;
  std::array<Clock, pipes_in_a_group> clocks_;
  std::array<Channel, std::size_t{pipes_in_a_group} * pipes_in_a_group> channels_;
  std::unordered_map<int, Fence> fences_;
  Fence all_arrays_;
};

}  // namespace tilewright::aicore::detail
