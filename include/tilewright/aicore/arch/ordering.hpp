#pragma once

#include "tilewright/aicore/arch/hazards.hpp"
#include "tilewright/aicore/arch/recorder.hpp"

namespace tilewright::aicore::detail {

/// Finds the flags that the instructions of one group need, so that two operations that touch the
/// same memory run in the order in which they were recorded. None is asked for if others imply it.
/// A subclass places them. Here an Event's position counts its own pipe's steps.
class Ordering {
 public:
  Ordering(const Ordering&) = delete;
  Ordering& operator=(const Ordering&) = delete;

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

 protected:
  using Kind = Instruction::Kind;

  /// An instruction, or only a place for flags.
  struct Step {
    Port port;
    std::optional<Instruction> instruction;
    Clock clock;
    Index issued;  ///< Its core has this many instructions before it, flags aside.
  };

  /// A flag within a core holds one set, so the lower ids take turns. This one says that they are
  /// free again, if nothing else has.
  static constexpr int acknowledgement = Flag::ids - 1;

  Ordering(Recorder& recorder, int group)
      : recorder_(recorder),
        listing_(recorder.listing()),
        cube_(group * cores_in_a_group),
        log_(listing_, {cube_, cores_in_a_group}) {}
  virtual ~Ordering() = default;

  /// Makes the next step of `to` wait for some earlier ones, of which the latest comes first.
  virtual void order(std::span<Event> needed, Port to) = 0;

  /// Gives the cores their instructions back, with the flags.
  virtual void write_instructions() = 0;

  Clock& clock_of(Port port) { return nth(clocks_, pipe_index(port)); }
  std::vector<std::size_t>& steps_of(Port port) { return nth(by_pipe_, pipe_index(port)); }
  Event next_on(Port port) { return {port, static_cast<std::uint32_t>(steps_of(port).size())}; }

  static int channel_index(Port from, Port to) {
    return pipe_index(from) * pipes_in_a_group + pipe_index(to);
  }

  static bool are_siblings(Port x, Port y) { return x.member() + y.member() == 3; }

  Event add_step(Port port, std::optional<Instruction> instruction) {
    const Event event = next_on(port);
    note(clock_of(port), event);
    steps_of(port).push_back(steps_.size());
    steps_.push_back({port, instruction, clock_of(port), nth(issued_, port.member())});
    if (instruction) ++nth(issued_, port.member());
    return event;
  }

  Recorder& recorder_;
  Listing& listing_;
  int cube_;
  std::vector<Step> steps_;
  std::array<Index, cores_in_a_group> issued_{};

 private:
  /// The accesses to some arrays, and the last barrier that ordered them.
  struct Guard {
    Clock touched;
    std::optional<Event> barrier;
  };

  std::pair<std::size_t, std::size_t> place_of(const Instruction& instruction) const {
    if (instruction.kind != Kind::barrier) return {2 * std::size_t{instruction.number} + 1, 0};
    return {2 * listing_.barriers[instruction.number].operations_before, instruction.number};
  }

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
        for (Guard* guard : {&guards_[access.array], &all_arrays_}) {
          note(guard->touched, event);
          if (guard->barrier) need(*guard->barrier);
        }
      }
    }
    // The latest step comes first, as it may imply the others.
    std::ranges::sort(needed, std::greater(),
                      [&](const Event& one) { return steps_of(one.port)[one.position]; });
    order(needed, port);
    add_step(port, instruction);
  }

  /// Adds the barrier of both vector cores. The first of them waits for the cube core too.
  void add_barrier(const Instruction& instruction) {
    std::vector<Guard*> guards{&all_arrays_};
    if (const auto& arrays = listing_.barriers[instruction.number].arrays) {
      guards.clear();
      for (const int array : *arrays) guards.push_back(&guards_[array]);
    }
    Clock touched;
    for (const Guard* guard : guards) touched.join(guard->touched);
    Clock known;
    for (const int core : {cube_ + 2, cube_ + 1}) {
      const Port scalar{core, Pipe::scalar};
      for_each_port([&](Port port) {
        const std::uint32_t done = nth(touched.done, pipe_index(port));
        Event last{port, done - 1};
        if (done > 0 && std::max(port.core, cube_ + 1) == core) order({&last, 1}, scalar);
      });
      const Event event = add_step(scalar, instruction);
      known.join(clock_of(scalar));
      for (Guard* guard : guards) guard->barrier = event;
    }
    steps_.back().clock = known;
    for_each_port([&](Port port) {
      if (port.core != cube_) clock_of(port).join(known);
    });
  }

  AccessLog log_;
  std::vector<Event> needed_;
  std::array<std::vector<std::size_t>, pipes_in_a_group> by_pipe_;
  std::array<Clock, pipes_in_a_group> clocks_;
  std::unordered_map<int, Guard> guards_;
  Guard all_arrays_;
};

}  // namespace tilewright::aicore::detail
