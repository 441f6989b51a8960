#pragma once

#include "tilewright/aicore/arch/deadlock.hpp"
#include "tilewright/aicore/arch/fabric.hpp"
#include "tilewright/aicore/arch/flags.hpp"
#include "tilewright/aicore/arch/report.hpp"
#include "tilewright/core/interrupt.hpp"

namespace tilewright::aicore::detail {

/// Times and checks a listing, with no arithmetic.
///
/// Each pipe runs on by its own clock until it needs a flag that is not set, or GM. Only transfers
/// affect each other's speed, so only the Fabric keeps one time for all. Times are in cycles.
class Engine {
 public:
  explicit Engine(const Listing& listing)
      : listing_(listing),
        fit_(listing.chip.calibration),
        fabric_(listing),
        flags_(listing),
        hazards_(listing),
        tracks_(static_cast<std::size_t>(listing.groups() * tracks_in_a_group)),
        issuers_(listing.cores.size()) {
    for (int core = 0; core < std::ssize(listing.cores); ++core) {
      for (const Pipe pipe : all_pipes) {
        if (track_of({core, pipe}) >= 0) track({core, pipe}).port = {core, pipe};
      }
      wake({core, Pipe::scalar});
    }
    report_.spans.reserve(listing.operations.size() + listing.cores.size());
  }

  /// An error has a line for each kind of fault.
  Result<Report> run() {
    for (;;) {
      while (!awake_.empty()) {
        Track& next = *awake_.back();
        awake_.pop_back();
        next.awake = false;
        advance(next);
      }
      const std::optional<int> ticket = fabric_.finish_one();
      if (!ticket) break;
      end_transfer(nth(tracks_, *ticket));
    }
    TILEWRIGHT_TRY(faults());
    return finished_report();
  }

  /// The numbers of the operations, in an order that the flags allow.
  const std::vector<std::uint32_t>& order() const { return order_; }

 private:
  struct Track : Event {
    std::size_t stretch = 0;
    Clock clock;
    double time = 0;          // When it is free.
    double visible = 0;       // When what it has moved has arrived.
    double began = 0;         // Its last operation.
    double earliest_end = 0;  // Of its next, under the unit flag.
    bool transferring = false;
    bool awake = false;
  };

  /// The scalar pipe issues the instructions from `first` on at an even pace, until it must wait.
  struct Stretch {
    std::uint32_t first = 0;
    double time = 0;
    Clock clock;
  };

  struct Issuer {
    std::vector<Stretch> stretches = std::vector<Stretch>(1);
    std::uint32_t issued = 0;
  };

  Track& track(Port port) { return nth(tracks_, chip_pipe_index(port)); }

  void wake(Port port) {
    if (Track& woken = track(port); !std::exchange(woken.awake, true)) awake_.push_back(&woken);
  }

  double issue_time(const Stretch& stretch, std::uint32_t end) const {
    return stretch.time + (end - stretch.first) * fit_.issue_cycles;
  }

  /// Moves on to the pipe's own next instruction. False if there is none.
  bool seek(Track& own) const {
    const std::vector<Instruction>& all = nth(listing_.cores, own.port.core);
    while (own.position < all.size() && all[own.position].pipe != own.port.pipe) ++own.position;
    return own.position < all.size();
  }

  void advance(Track& own) {
    Issuer& issuer = nth(issuers_, own.port.core);
    const bool issues = own.port.pipe == Pipe::scalar;
    while (!own.transferring) {
      tilewright::detail::poll_interrupt();
      const bool more = seek(own);
      if (issues) issue_up_to(own.port.core, own.position);
      if (!more || own.position > issuer.issued) return;

      while (own.stretch + 1 < issuer.stretches.size() &&
             issuer.stretches[own.stretch + 1].first <= own.position) {
        own.clock.join(issuer.stretches[++own.stretch].clock);
      }
      own.time = std::max(own.time, issue_time(issuer.stretches[own.stretch], own.position + 1));
      nth(own.clock.done, track_of(own.port)) = own.position + 1;
      if (!execute(own, listing_.instruction_at(own))) return;
      step(own);
    }
  }

  void step(Track& own) {
    ++own.position;
    if (own.port.pipe != Pipe::scalar) return;
    end_stretch(own.port.core, own.position);
    nth(issuers_, own.port.core).stretches.push_back({own.position, own.time, own.clock});
  }

  void issue_up_to(int core, std::uint32_t position) {
    if (std::exchange(nth(issuers_, core).issued, position) == position) return;
    for (const Pipe pipe : all_pipes) {
      if (pipe != Pipe::scalar && track_of({core, pipe}) >= 0) wake({core, pipe});
    }
  }

  void end_stretch(int core, std::uint32_t end) {
    const Stretch& stretch = nth(issuers_, core).stretches.back();
    if (end > stretch.first)
      add_span("issue", {core, Pipe::scalar}, stretch.time, issue_time(stretch, end));
  }

  /// False if it has not ended yet.
  bool execute(Track& own, const Instruction& instruction) {
    if (instruction.waits()) return wait(own, instruction);
    if (instruction.kind == Instruction::Kind::operation) return operate(own, instruction.number);
    if (instruction.kind == Instruction::Kind::barrier) return arrive(own);

    const Flag& flag = listing_.flags[instruction.number];
    const double crossing = flag.from.core != flag.to.core ? fit_.latency_cycles : 0;
    flags_.set(instruction.number,
               {std::max(own.time, own.visible) + crossing, own.began, own.clock}, own.position);
    wake(flag.to);
    return true;
  }

  bool wait(Track& own, const Instruction& instruction) {
    const std::optional<Signal> signal = flags_.consume(instruction.number, own.position);
    if (!signal) return false;
    own.clock.join(signal->clock);
    if (instruction.kind == Instruction::Kind::unit_wait) {
      own.time = std::max(own.time, signal->operation_began);
      own.earliest_end = std::max(own.earliest_end, signal->time);
    } else {
      own.time = std::max(own.time, signal->time);
    }
    return true;
  }

  bool operate(Track& own, std::uint32_t number) {
    const RecordedOperation& operation = listing_.operations[number];
    hazards_.check(operation, own, own.clock);
    order_.push_back(number);
    own.began = own.time;
    if (operation.global < 0) {
      end_operation(own, operation, own.time + fit_.start_cycles + operation.cycles);
      return true;
    }
    const GlobalAccess& access = nth(listing_.global_accesses, operation.global);
    if (!access.writes) report_.bytes_read += access.bytes;
    fabric_.request(access, own.time + fit_.start_cycles, operation.cycles,
                    chip_pipe_index(own.port));
    own.transferring = true;
    return false;
  }

  void end_operation(Track& own, const RecordedOperation& operation, double end) {
    // The time in which it waits for the pipe that it follows is not work.
    own.began += std::max(own.earliest_end - end, 0.0);
    own.time = std::max(end, own.earliest_end);
    add_span(operation.name, own.port, own.began, own.time);
  }

  void end_transfer(Track& own) {
    const RecordedOperation& operation = listing_.operations[listing_.instruction_at(own).number];
    end_operation(own, operation, fabric_.now());
    // The source of a write is free at once; the flag to another core pays for its arrival.
    if (!nth(listing_.global_accesses, operation.global).writes)
      own.visible = own.time + fit_.latency_cycles;
    own.transferring = false;
    step(own);
    wake(own.port);
  }

  /// The last vector core to arrive takes them all past the barrier.
  bool arrive(Track& own) {
    if (std::ranges::count(arrived_, &own) == 0) arrived_.push_back(&own);
    if (std::ssize(arrived_) < 2 * listing_.groups()) return false;

    std::vector<Clock> groups(static_cast<std::size_t>(listing_.groups()));
    double last = 0;
    for (const Track* other : arrived_) {
      nth(groups, other->port.cube()).join(other->clock);
      last = std::max(last, other->time);
    }
    hazards_.pass_barrier(groups);
    for (Track* other : std::exchange(arrived_, {})) {
      other->clock = nth(groups, other->port.cube());
      ++other->clock.barriers;
      other->time = last + fit_.latency_cycles;
      step(*other);
      wake(other->port);
    }
    return false;
  }

  double microseconds(double cycles) const {
    return fit_.launch_microseconds + cycles / (1000 * listing_.chip.gigahertz);
  }

  void add_span(const char* name, Port port, double begin, double end) {
    report_.spans.push_back({name, port, microseconds(begin), microseconds(end)});
  }

  Status faults() {
    std::vector<Event> stuck;
    for (Track& own : tracks_) {
      if (seek(own)) stuck.push_back(own);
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
      end_stretch(core, nth(issuers_, core).issued);
    report_.chip = listing_.chip.name;
    report_.cores = listing_.groups();
    report_.microseconds = report_.launch_microseconds = fit_.launch_microseconds;
    for (const Span& span : report_.spans)
      report_.microseconds = std::max(report_.microseconds, span.end);
    report_.bytes_from_gm = fabric_.bytes_from_gm();
    return std::move(report_);
  }

  const Listing& listing_;
  const Calibration& fit_;
  Fabric fabric_;
  Flags flags_;
  Hazards hazards_;
  std::vector<Track> tracks_;
  std::vector<Issuer> issuers_;
  std::vector<Track*> awake_;
  std::vector<Track*> arrived_;
  std::vector<std::uint32_t> order_;
  Report report_;
};

}  // namespace tilewright::aicore::detail
