#pragma once

#include <span>

#include "tilewright/aicore/arch/hazards.hpp"

namespace tilewright::aicore::detail {

/// Follows the waits from one stuck pipe until they close a cycle, or reach what will never come.
class Deadlock {
 public:
  /// `stuck` has the next instruction of each pipe that has not finished.
  Deadlock(const Listing& listing, std::span<const Event> stuck)
      : listing_(listing), stuck_(stuck) {}

  Status status() const {
    std::vector<const Event*> path;
    std::vector<std::string> steps;
    const Event* event = &stuck_.front();
    while (event != nullptr && std::ranges::count(path, event) == 0) {
      path.push_back(event);
      steps.push_back(port_name(event->port) + " (instruction " + std::to_string(event->position) +
                      ") ");
      event = follow(*event, steps.back());
    }
    // The pipes that only wait behind the cause are left out.
    const auto first =
        event != nullptr ? std::ranges::find(path, event) - path.begin() : std::ssize(path) - 1;
    std::string text = event != nullptr ? "deadlock, in a cycle of waits: " : "deadlock: ";
    for (auto step = steps.begin() + first; step != steps.end(); ++step)
      text += *step + (step + 1 != steps.end() ? "; " : "");
    return invalid_value(text);
  }

 private:
  /// Says what `event` waits for, and gives the pipe that would have to go on first, if one can.
  const Event* follow(const Event& event, std::string& text) const {
    const Event* const scalar = stuck_at({event.port.core, Pipe::scalar});
    if (scalar != nullptr && scalar->position < event.position) {
      text += "waits to be issued";
      return scalar;
    }
    const Instruction& instruction = listing_.instruction_at(event);
    if (instruction.kind == Instruction::Kind::barrier) return follow_barrier(text);

    const Flag& flag = listing_.flags[instruction.number];
    text += "waits for " + flag_name(flag);
    const Event* const setter = stuck_at(flag.from);
    if (setter != nullptr && comes_to(*setter, Instruction::Kind::set, instruction.number))
      return setter;
    text += ", which is set too few times";
    return nullptr;
  }

  const Event* follow_barrier(std::string& text) const {
    int core = 0;
    const Event* late = nullptr;
    for (; core < std::ssize(listing_.cores); ++core) {
      if (is_cube_core(core)) continue;
      late = stuck_at({core, Pipe::scalar});
      if (late == nullptr || listing_.instruction_at(*late).kind != Instruction::Kind::barrier)
        break;
    }
    text += "waits at a barrier for " + core_name(core);
    if (late != nullptr && comes_to(*late, Instruction::Kind::barrier, 0)) return late;
    text += ", which never comes to it";
    return nullptr;
  }

  bool comes_to(const Event& from, Instruction::Kind kind, std::uint32_t number) const {
    const auto rest = std::span(nth(listing_.cores, from.port.core)).subspan(from.position);
    return std::ranges::any_of(
        rest, [&](const Instruction& next) { return next.kind == kind && next.number == number; });
  }

  const Event* stuck_at(Port port) const {
    const auto found = std::ranges::find(stuck_, port, &Event::port);
    return found != stuck_.end() ? &*found : nullptr;
  }

  const Listing& listing_;
  std::span<const Event> stuck_;
};

}  // namespace tilewright::aicore::detail
