#pragma once

#include <span>

#include "tilewright/aicore/arch/hazards.hpp"

namespace tilewright::aicore::detail {

/// Explains a hang. It follows the waits from one blocked pipe until they form a cycle, or reach a
/// flag or a barrier that will never come.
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
      steps.push_back(listing_.names.port(event->port) + " (instruction " +
                      std::to_string(event->position) + ") ");
      event = follow(*event, steps.back());
    }
    // Pipes that are merely queued behind the cause are left out of the message.
    const auto first =
        event != nullptr ? std::ranges::find(path, event) - path.begin() : std::ssize(path) - 1;
    std::string text = event != nullptr ? "deadlock, in a cycle of waits: " : "deadlock: ";
    for (auto step = steps.begin() + first; step != steps.end(); ++step)
      text += *step + (step + 1 != steps.end() ? "; " : "");
    return invalid_value(text);
  }

 private:
  /// Appends what `event` waits for to `text`. Returns the blocked pipe that could release it, or
  /// null if there is none.
  const Event* follow(const Event& event, std::string& text) const {
    const Event* const scalar = stuck_at({event.port.core, Pipe::scalar});
    if (scalar != nullptr && scalar->position < event.position) {
      text += "waits to be issued";
      return scalar;
    }
    const Instruction& instruction = listing_.instruction_at(event);
    if (instruction.kind == Instruction::Kind::barrier) return follow_barrier(event, text);

    const Flag& flag = listing_.flags[instruction.number];
    text += "waits for " + listing_.names.flag(flag);
    const Event* const setter = stuck_at(flag.from);
    if (setter != nullptr && has_ahead(*setter, Instruction::Kind::set, instruction.number))
      return setter;
    text += ", which is set too few times";
    return nullptr;
  }

  const Event* follow_barrier(const Event& event, std::string& text) const {
    const auto scope_at = [&](const Event* own) -> std::optional<Scope> {
      if (own == nullptr || listing_.instruction_at(*own).kind != Instruction::Kind::barrier)
        return std::nullopt;
      return listing_.barriers[listing_.instruction_at(*own).number].scope;
    };
    const Names& names = listing_.names;
    const std::optional<Scope> scope = scope_at(&event);
    int core = 0;
    const Event* late = nullptr;
    for (; core < std::ssize(listing_.cores); ++core) {
      const bool is_near = names.card_of(core) == names.card_of(event.port.core);
      if (is_cube_core(core) || (scope == Scope::card && !is_near)) continue;
      late = stuck_at({core, Pipe::scalar});
      if (scope_at(late) != scope) break;
    }
    text += "waits at a barrier for " + names.core(core);
    if (late != nullptr && has_ahead(*late, Instruction::Kind::barrier, std::nullopt)) return late;
    text += ", which never comes to it";
    return nullptr;
  }

  /// Returns whether the core has such an instruction at or after `from`.
  bool has_ahead(const Event& from, Instruction::Kind kind,
                 std::optional<std::uint32_t> number) const {
    const auto rest = std::span(nth(listing_.cores, from.port.core)).subspan(from.position);
    return std::ranges::any_of(rest, [&](const Instruction& next) {
      return next.kind == kind && next.number == number.value_or(next.number);
    });
  }

  const Event* stuck_at(Port port) const {
    const auto found = std::ranges::find(stuck_, port, &Event::port);
    return found != stuck_.end() ? &*found : nullptr;
  }

  const Listing& listing_;
  std::span<const Event> stuck_;
};

}  // namespace tilewright::aicore::detail
