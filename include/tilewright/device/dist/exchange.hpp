#pragma once

// What the launch of every distributed operator does.

#include "tilewright/arch/targets.hpp"
#include "tilewright/device/checks.hpp"
#include "tilewright/device/dist/transfer.hpp"
#include "tilewright/device/workers.hpp"
#include "tilewright/kernel/exchange/courier.hpp"
#include "tilewright/kernel/exchange/overlap.hpp"
#include "tilewright/runtime/carver.hpp"

namespace tilewright::dist::detail {

using kernel::detail::ClusterStep;
using kernel::detail::Courier;
using kernel::detail::Errand;
using kernel::detail::Load;
using schedule::detail::Cluster;
using schedule::detail::Clusters;
using schedule::detail::Run;
using tile::detail::InputSpan;
using tile::detail::OutputSpan;
using tilewright::detail::CallFacts;
using tilewright::detail::Carver;
using tilewright::detail::on_target;
using tilewright::detail::Phase;
using tilewright::detail::Workers;

/// A borrowed pattern of any type.
struct AnyPattern {
  template <Pattern P>
  explicit AnyPattern(const P& given)
      : name(P::name), pattern(&given), ask([](const void* self, const Census& census, Way way) {
          return static_cast<const P*>(self)->rows(census, way);
        }) {
    if constexpr (requires { given.counts; }) counts = given.counts;
  }

  std::string_view name;
  std::optional<std::span<const Index>> counts{};
  const void* pattern;
  Range (*ask)(const void*, const Census&, Way);
};

/// A tensor of [first, ..., columns], which ranks divide along its first axis.
struct Shape {
  ArrayLayout layout;

  Index first() const { return layout.extent(first_axis()); }

  /// The rows to a step of that axis.
  Index unit() const {
    Index rows = 1;
    for (int axis = 1; axis < first_axis(); ++axis) rows *= layout.extent(axis);
    return rows;
  }

  Shape with(Index steps, Index columns) const {
    return {tilewright::detail::contiguous_layout(layout.rank(), [&](int axis) {
      return axis == 0 ? columns : axis == first_axis() ? steps : layout.extent(axis);
    })};
  }

  /// Such as "[*, 8]".
  std::string text_without_first() const {
    const std::string text = layout.shape_text();
    return "[*" + text.substr(text.find_first_of(",]"));
  }

 private:
  int first_axis() const { return std::max(layout.rank() - 1, 1); }
};

inline Status check_has_rows(std::string_view name, const AnyArray& array) {
  if (array.layout().rank() >= 2) return {};
  return invalid_value(name, " has shape ", array.layout().shape_text(),
                       "; it must be [rows, ..., size]");
}

/// One rank's part in one call. It borrows everything.
class Exchange {
 public:
  /// Of all the ranks together.
  static constexpr Index most_groups = 8192;

  Exchange(comm::detail::Collective& call, const Transfer& transfer, const Context& context)
      : call_(call), transfer_(transfer), context_(context) {}

  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  /// Call it first.
  template <class TargetList>
  Status prepare() {
    TILEWRIGHT_TRY(check_transfer(transfer_));
    if (transfer_.workers > 0 && !transport().serves_any_thread()) {
      return invalid_value("comm_workers is ", transfer_.workers,
                           "; it must be 0, as MPI was started below MPI_THREAD_SERIALIZED");
    }
    const Result<Isa> isa = TargetList::choose(context_.isa);
    TILEWRIGHT_TRY(isa.status());
    isa_ = *isa;
    const Result<Executor*> executor = context_.resolved_executor();
    TILEWRIGHT_TRY(executor.status());
    computing_.all = *executor;
    computing_.count = std::clamp((*executor)->concurrency() - dedicated(), 1, max_threads / 2);
    context_.executor = &computing_;
    if (transport().spans_hosts() && dedicated() == 0) context_.chore = &chore_;
    return {};
  }

  int rank() const { return transport().rank(); }
  int ranks() const { return transport().size(); }
  Isa isa() const { return isa_; }
  Payload payload() const { return transfer_.payload; }

  /// For the compute block.
  const Context& context() const { return context_; }

  /// How many clusters the inputs are sent ahead of the compute, and its results taken in behind
  /// it.
  Index lead() const { return transport().spans_hosts() ? comm::detail::Channel::stages : 2; }
  Index lag() const { return transport().spans_hosts() ? 2 : 1; }

  /// A cluster that has arrived needs a buffer beside that of the one being computed.
  Index buffers() const { return dedicated() > 0 ? 2 : 1; }

  Courier courier(int channel, DType dtype) const {
    return {call_, channel, wire_for(payload(), dtype)};
  }

  /// Names the call, and says what the ranks must agree on.
  void state(std::string name, const std::string& subject) {
    name_ = std::move(name);
    statement_ = name_ + " " + subject + describe(transfer_);
  }

  /// Tells the others of this rank's rows at home, its groups and its pattern's counts, and waits
  /// for theirs.
  Result<Census> take_census(Index rows, Index groups, std::span<const Index> counts) {
    std::vector<Index> numbers{rows, groups};
    numbers.insert(numbers.end(), counts.begin(), counts.end());
    Census census;
    TILEWRIGHT_TRY(call_.poll_ranks(statement_, numbers, [&](std::span<const Index> theirs) {
      census.add(theirs[0], theirs[1], theirs.subspan(2));
    }));
    if (census.all_groups() <= most_groups) return census;
    return invalid_value("the ranks have ", census.all_groups(),
                         " experts; they must have at most ", most_groups);
  }

  /// Likewise, checking the pattern against the rows of `name`.
  Result<Census> take_census(const AnyPattern& pattern, std::string_view name, Index rows,
                             Index groups) {
    const std::span<const Index> counts = pattern.counts.value_or(std::span<const Index>());
    if (pattern.counts) TILEWRIGHT_TRY(check_counts(counts, name, rows));
    Result<Census> census = take_census(rows, groups, counts);
    TILEWRIGHT_TRY(census.status());
    if (pattern.counts && std::ssize(counts) != census->all_groups()) {
      return invalid_value("counts has ", counts.size(), " entries; it must have ",
                           census->all_groups(), ", one for each ",
                           census->all_groups() == ranks() ? "rank" : "of all the ranks' experts");
    }
    for (int host = 0; host < ranks(); ++host) {
      for (Index group = 0; group < census->groups(host).size; ++group) {
        const Range sent = pattern.ask(pattern.pattern, *census, {rank(), host, group});
        TILEWRIGHT_TRY(tilewright::detail::check_within("rows", sent, rows));
      }
    }
    return census;
  }

  static Traffic traffic(const Census& census, const AnyPattern& pattern, Index unit,
                         bool alike = false) {
    return {census, [&](Way way) { return pattern.ask(pattern.pattern, census, way); }, unit,
            alike};
  }

  Result<Cut> cut(const Traffic& traffic, Index columns, Wire wire, Work work) const {
    const Index message_bytes = call_.team().channels[0].message_bytes();
    return CutPlanner(traffic, columns, wire, transport().spans_hosts(), message_bytes)
        .choose(work, transfer_.cluster);
  }

  /// Proposes the call, and runs `body(overlap, workers, memory)`. `facts` are the compute block's.
  Status launch(
      Index bytes, FunctionRef<CallFacts()> facts,
      FunctionRef<Status(const kernel::detail::Overlap&, const Workers&, std::byte*)> body) {
    tilewright::detail::Timeline link;
    const auto all_facts = [&] {
      CallFacts told = facts();
      told.name = name_;
      told.link = transport().spans_hosts() ? &link : nullptr;
      return told;
    };
    Status outcome;
    const auto run = [&](const Workers& all, std::byte* memory) {
      const bool traced = all.timelines != nullptr;
      ThreadPool& couriers = call_.team().couriers;
      if (dedicated() > 0) couriers.resize(dedicated());
      const Workers own{&couriers, dedicated(),
                        traced ? all.timelines + computing_.count : nullptr};
      const LinkTrace trace(transport(), traced ? &link : nullptr);
      outcome = call_.propose(statement_);
      if (outcome.ok())
        outcome = body({call_.team(), all.first(computing_.count), own},
                       all.first(computing_.count), memory);
      if (outcome.ok()) outcome = call_.finish();
    };

    // Its own kept memory, as a compute block may use the thread's.
    Status started;
    TILEWRIGHT_TRY(
        tilewright::detail::with_kept_workspace<Exchange>(bytes + 1, [&](std::byte* memory) {
          started = tilewright::detail::with_workers(context_, computing_.count + dedicated(),
                                                     bytes, memory, all_facts, run);
        }));
    return started.ok() ? outcome : started;
  }

  Status confirm() { return call_.confirm(); }

 private:
  /// The workers that are not dedicated.
  struct Computing final : Executor {
    Executor* all = nullptr;
    int count = 1;

    int concurrency() const override { return count; }
    void run(int tasks, TaskRef task) override { all->run(tasks, task); }
  };

  struct LinkTrace {
    LinkTrace(comm::Transport& traced, tilewright::detail::Timeline* timeline) : transport(traced) {
      transport.trace_link(timeline);
    }
    LinkTrace(const LinkTrace&) = delete;
    LinkTrace& operator=(const LinkTrace&) = delete;
    ~LinkTrace() { transport.trace_link(nullptr); }

    comm::Transport& transport;
  };

  comm::Transport& transport() const { return call_.transport(); }
  int dedicated() const { return static_cast<int>(transfer_.workers); }

  static Status check_counts(std::span<const Index> counts, std::string_view name, Index rows) {
    if (std::ssize(counts) > most_groups)
      return invalid_value("counts has ", counts.size(), " entries; it must have at most ",
                           most_groups);
    Index total = 0;
    for (std::size_t i = 0; i < counts.size(); total += counts[i++]) {
      if (counts[i] < 0 || counts[i] > rows)
        return invalid_value("counts[", i, "] is ", counts[i], "; it must be from 0 to the ", rows,
                             " rows of ", name);
    }
    if (total == rows) return {};
    return invalid_value("counts add up to ", total, "; they must to the ", rows, " rows of ",
                         name);
  }

  comm::detail::Collective& call_;
  const Transfer& transfer_;
  Context context_;
  Isa isa_ = Isa::portable;
  Computing computing_;
  kernel::detail::Progress progress_{transport()};
  Chore chore_{progress_};
  std::string name_;
  std::string statement_;
};

}  // namespace tilewright::dist::detail
