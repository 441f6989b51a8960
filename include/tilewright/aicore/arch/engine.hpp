#pragma once

#include "tilewright/aicore/arch/deadlock.hpp"
#include "tilewright/aicore/arch/flags.hpp"
#include "tilewright/aicore/arch/memory_system.hpp"
#include "tilewright/core/interrupt.hpp"

namespace tilewright::aicore::detail {

/// Times and checks a listing, without doing its arithmetic. Times are in cycles.
///
/// Each pipe advances on its own time until it needs GM, or a flag that is not set. Only transfers
/// affect each other's speed, so only the MemorySystem keeps a time that all pipes share.
class Engine {
 public:
  explicit Engine(const Listing& listing)
      : listing_(listing),
        calibration_(listing.chip.calibration),
        memory_(listing),
        flags_(listing),
        hazards_(listing),
        pipes_(static_cast<std::size_t>(listing.groups() * pipes_in_a_group)),
        issuers_(listing.cores.size()),
        arrived_(static_cast<std::size_t>(listing.names.cards) + 1) {
    for (int core = 0; core < std::ssize(listing.cores); ++core) {
      for (const Pipe pipe : all_pipes) {
        if (pipe_index({core, pipe}) >= 0) state_of({core, pipe}).port = {core, pipe};
      }
      wake({core, Pipe::scalar});
    }
    report_.spans.reserve(listing.operations.size() + listing.cores.size());
  }

  /// Runs the program. An error message has one line for each kind of fault.
  Result<Report> run() {
    for (;;) {
      while (!awake_.empty()) {
        PipeState& next = *awake_.back();
        awake_.pop_back();
        next.awake = false;
        advance(next);
      }
      const std::optional<int> ticket = memory_.finish_one();
      if (!ticket) break;
      end_transfer(nth(pipes_, *ticket));
    }
    TILEWRIGHT_TRY(faults());
    return finished_report();
  }

  /// Returns the numbers of the operations in an order that the flags allow.
  const std::vector<std::uint32_t>& order() const { return order_; }

 private:
  /// A pipe's next instruction, and its state before that instruction.
  struct PipeState : Event {
    std::size_t issue_run = 0;  // This IssueRun issued the current instruction.
    Clock clock;
    double time = 0;          // The pipe is free from this time.
    double visible = 0;       // The data that it has read has arrived by this time.
    double began = 0;         // Its last operation began at this time.
    double earliest_end = 0;  // The unit flag keeps its next operation from ending sooner.
    bool transferring = false;
    bool at_barrier = false;
    bool awake = false;
  };

  /// Instructions that the scalar pipe issues at an even pace, from `first` until its own next
  /// instruction, which may make it wait.
  struct IssueRun {
    std::uint32_t first = 0;
    double time = 0;
    Clock clock;
  };

  /// How far a core's scalar pipe has issued instructions.
  struct Issuer {
    std::vector<IssueRun> runs = std::vector<IssueRun>(1);
    std::uint32_t issued = 0;
  };

  PipeState& state_of(Port port) { return nth(pipes_, chip_pipe_index(port)); }

  /// Queues a pipe to be advanced, unless it is queued already.
  void wake(Port port) {
    if (PipeState& woken = state_of(port); !std::exchange(woken.awake, true))
      awake_.push_back(&woken);
  }

  /// Returns the time by which the instructions before `end` have been issued.
  double issue_time(const IssueRun& issue_run, std::uint32_t end) const {
    return issue_run.time + (end - issue_run.first) * calibration_.issue_cycles;
  }

  /// Moves to the pipe's next instruction, and returns false if it has none.
  bool seek(PipeState& state) const {
    const std::vector<Instruction>& all = nth(listing_.cores, state.port.core);
    while (state.position < all.size() && all[state.position].pipe != state.port.pipe)
      ++state.position;
    return state.position < all.size();
  }

  /// Runs a pipe's instructions until it blocks or finishes.
  void advance(PipeState& state) {
    Issuer& issuer = nth(issuers_, state.port.core);
    const bool issues = state.port.pipe == Pipe::scalar;
    while (!state.transferring) {
      tilewright::detail::poll_interrupt();
      const bool more = seek(state);
      if (issues) issue_up_to(state.port.core, state.position);
      if (!more || state.position > issuer.issued) return;

      while (state.issue_run + 1 < issuer.runs.size() &&
             issuer.runs[state.issue_run + 1].first <= state.position) {
        state.clock.join(issuer.runs[++state.issue_run].clock);
      }
      state.time =
          std::max(state.time, issue_time(issuer.runs[state.issue_run], state.position + 1));
      nth(state.clock.done, pipe_index(state.port)) = state.position + 1;
      if (!execute(state, listing_.instruction_at(state))) return;
      step(state);
    }
  }

  /// Moves past a finished instruction. On the scalar pipe, that begins a new IssueRun.
  void step(PipeState& state) {
    ++state.position;
    if (state.port.pipe != Pipe::scalar) return;
    end_issue_run(state.port.core, state.position);
    nth(issuers_, state.port.core).runs.push_back({state.position, state.time, state.clock});
  }

  /// Lets the core's other pipes run the instructions before `position`.
  void issue_up_to(int core, std::uint32_t position) {
    if (std::exchange(nth(issuers_, core).issued, position) == position) return;
    for (const Pipe pipe : all_pipes) {
      if (pipe != Pipe::scalar && pipe_index({core, pipe}) >= 0) wake({core, pipe});
    }
  }

  /// Adds the core's current IssueRun to the report.
  void end_issue_run(int core, std::uint32_t end) {
    const IssueRun& issue_run = nth(issuers_, core).runs.back();
    if (end > issue_run.first)
      add_span("issue", {core, Pipe::scalar}, issue_run.time, issue_time(issue_run, end));
  }

  /// Returns true if the caller should move past the instruction. Otherwise the pipe is blocked,
  /// and whatever releases it will wake it.
  bool execute(PipeState& state, const Instruction& instruction) {
    if (instruction.waits()) return wait(state, instruction);
    if (instruction.kind == Instruction::Kind::operation)
      return begin_operation(state, instruction.number);
    if (instruction.kind == Instruction::Kind::barrier)
      return arrive_at_barrier(state, listing_.barriers[instruction.number].scope);

    const Flag& flag = listing_.flags[instruction.number];
    const double crossing = flag.from.core != flag.to.core ? calibration_.latency_cycles : 0;
    flags_.set(instruction.number,
               {std::max(state.time, state.visible) + crossing, state.began, state.clock},
               state.position);
    wake(flag.to);
    return true;
  }

  bool wait(PipeState& state, const Instruction& instruction) {
    const std::optional<Signal> signal = flags_.consume(instruction.number, state.position);
    if (!signal) return false;
    state.clock.join(signal->clock);
    if (instruction.kind == Instruction::Kind::unit_wait) {
      state.time = std::max(state.time, signal->operation_began);
      state.earliest_end = std::max(state.earliest_end, signal->time);
    } else {
      state.time = std::max(state.time, signal->time);
    }
    return true;
  }

  bool begin_operation(PipeState& state, std::uint32_t number) {
    const RecordedOperation& operation = listing_.operations[number];
    hazards_.check(operation, state, state.clock);
    order_.push_back(number);
    state.began = state.time;
    if (operation.global < 0) {
      const double start = state.port.pipe == Pipe::vector ? listing_.chip.vector_start_cycles
                                                           : calibration_.start_cycles;
      end_operation(state, operation, state.time + start + operation.cycles);
      return true;
    }
    const GlobalAccess& access = nth(listing_.global_accesses, operation.global);
    memory_.request({&access, state.time + calibration_.start_cycles, operation.cycles,
                     chip_pipe_index(state.port)},
                    listing_.names.card_of(state.port.core));
    state.transferring = true;
    return false;
  }

  void end_operation(PipeState& state, const RecordedOperation& operation, double end) {
    // Time spent waiting under the unit flag does not count as work.
    state.began += std::max(state.earliest_end - end, 0.0);
    state.time = std::max(end, state.earliest_end);
    add_span(operation.name, state.port, state.began, state.time);
  }

  void end_transfer(PipeState& state) {
    const RecordedOperation& operation = listing_.operations[listing_.instruction_at(state).number];
    end_operation(state, operation, memory_.now());
    // A write frees its source at once. Its latency is charged to the flag that tells another core.
    if (!nth(listing_.global_accesses, operation.global).writes)
      state.visible = state.time + calibration_.latency_cycles;
    state.transferring = false;
    step(state);
    wake(state.port);
  }

  /// Handles a barrier. The last vector core to arrive moves them all past it.
  bool arrive_at_barrier(PipeState& state, Scope scope) {
    const Names& names = listing_.names;
    const bool of_team = scope == Scope::team;
    auto& arrived = nth(arrived_, of_team ? names.cards : names.card_of(state.port.core));
    if (!std::exchange(state.at_barrier, true)) arrived.push_back(&state);
    if (std::ssize(arrived) < 2 * (of_team ? listing_.groups() : names.card_groups)) return false;

    std::vector<Clock> groups = hazards_.known_after(state.clock.barrier);
    double last = 0;
    for (const PipeState* other : arrived) {
      nth(groups, other->port.cube()).join(other->clock);
      last = std::max(last, other->time);
    }
    const Chip& chip = listing_.chip;
    last += chip.cycles_in(of_team ? chip.links.barrier_microseconds : chip.barrier_microseconds);
    if (arrived.front()->port.cube() < names.card_groups || of_team)
      report_.barriers.push_back(microseconds(last));
    const std::uint32_t number = hazards_.pass_barrier(groups);
    for (PipeState* other : std::exchange(arrived, {})) {
      other->clock = nth(groups, other->port.cube());
      other->clock.barrier = number;
      other->time = last;
      other->at_barrier = false;
      step(*other);
      wake(other->port);
    }
    return false;
  }

  double microseconds(double cycles) const {
    return calibration_.launch_microseconds + calibration_.cold_start_microseconds +
           cycles / listing_.chip.cycles_in(1);
  }

  void add_span(const char* name, Port port, double begin, double end) {
    report_.spans.push_back({name, port, microseconds(begin), microseconds(end)});
  }

  /// Joins the first fault of each kind into one error.
  Status faults() {
    std::vector<Event> stuck;
    for (PipeState& state : pipes_) {
      if (seek(state)) stuck.push_back(state);
    }
    std::string text;
    for (const Status& fault :
         {hazards_.status(), flags_.overflow(),
          stuck.empty() ? flags_.left_set() : Deadlock(listing_, stuck).status()}) {
      if (!fault.ok()) text += (text.empty() ? "" : "\n") + fault.message();
    }
    return text.empty() ? Status() : invalid_value(text);
  }

  Report finished_report() {
    for (int core = 0; core < std::ssize(listing_.cores); ++core)
      end_issue_run(core, nth(issuers_, core).issued);
    report_.chip = listing_.chip.name;
    report_.cores = listing_.names.card_groups;
    report_.cards = listing_.names.cards;
    report_.launch_microseconds = calibration_.launch_microseconds;
    report_.microseconds = report_.start_microseconds = microseconds(0);
    for (const Span& span : report_.spans)
      report_.microseconds = std::max(report_.microseconds, span.end);
    report_.traced_microseconds = report_.microseconds;
    memory_.count_bytes(report_);
    return std::move(report_);
  }

  const Listing& listing_;
  const Calibration& calibration_;
  MemorySystem memory_;
  Flags flags_;
  Hazards hazards_;
  std::vector<PipeState> pipes_;
  std::vector<Issuer> issuers_;
  std::vector<PipeState*> awake_;
  std::vector<std::vector<PipeState*>> arrived_;  // For each card, and then for the team.
  std::vector<std::uint32_t> order_;
  Report report_;
};

}  // namespace tilewright::aicore::detail
