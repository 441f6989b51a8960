#pragma once

// This file has the steps that all distributed operators share.

#include "tilewright/core/checks.hpp"
#include "tilewright/device/workers.hpp"
#include "tilewright/dist/any_pattern.hpp"
#include "tilewright/dist/overlap.hpp"
#include "tilewright/dist/shape.hpp"
#include "tilewright/dist/transfer.hpp"
#include "tilewright/dist/transfer_engine.hpp"
#include "tilewright/runtime/scratch_allocator.hpp"

namespace tilewright::dist::detail {

using tilewright::detail::CallFacts;
using tilewright::detail::ScratchAllocator;
using tilewright::detail::take_rows;

/// Copies between messages and this rank's arrays, with the call's instruction set.
template <class TargetList>
struct MessageCopier {
  Isa isa;

  void fill(const MessageView& message, const InputSpan& from) const {
    on_target<TargetList>(isa, [&]<class Target>(Target) { message.fill<Target>(from); });
  }

  void copy_out(const MessageView& message, const OutputSpan& to) const {
    on_target<TargetList>(isa, [&]<class Target>(Target) { message.copy_to<Target>(to); });
  }

  /// Calls `compute` with an array for a cluster's rows, and then sends them. The array is the
  /// stage itself, unless the rows must be quantised, in which case it is `buffer`.
  Status send_results(TransferEngine& engine, const Cluster& cluster, const Workers& workers,
                      const AnyOutput& buffer,
                      FunctionRef<Status(const AnyOutput&)> compute) const {
    if (engine.wire().scaled) {
      TILEWRIGHT_TRY(
          compute(*OutputSpan{buffer, {0, cluster.rows}, {0, cluster.columns.size}}.matrix()));
      return engine.send(cluster, workers, [&](const RunPart& part) {
        fill(part.message, part.in_band(buffer, cluster.in_stage(part.run).begin));
      });
    }
    const Result<MessageView> stage = engine.claim(cluster);
    TILEWRIGHT_TRY(stage.status());
    TILEWRIGHT_TRY(compute(stage->values().array));
    return engine.publish(cluster, workers);
  }
};

/// One rank's side of a distributed operator's call. It agrees on the call with the other ranks,
/// plans the clusters, and divides the threads between computing and communicating. It borrows its
/// arguments.
class Exchange {
 public:
  Exchange(comm::detail::Collective& call, const Transfer& transfer, const Context& context)
      : call_(call), transfer_(transfer), context_(context) {}

  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  /// Checks the options, and chooses the instruction set and the threads. Call it first.
  template <class TargetList>
  Status prepare() {
    TILEWRIGHT_TRY(tilewright::detail::check_not_recording());
    TILEWRIGHT_TRY(check_transfer(transfer_));
    if (transfer_.comm_workers > 0 && !transport().serves_any_thread()) {
      return invalid_value("comm_workers is ", transfer_.comm_workers,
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

  /// Returns the context for the compute block, whose executor leaves out the dedicated workers.
  const Context& context() const { return context_; }

  /// Inputs are sent `lead` clusters ahead of the computation, and results are received `lag`
  /// clusters behind it.
  static Index lead() { return 2; }
  Index lag() const { return transport().spans_hosts() ? 2 : 1; }

  /// Takes the buffers that clusters are received into, in turn. Dedicated workers receive one
  /// cluster while another is computed, so they need two. Otherwise both entries are one buffer.
  std::array<AnyOutput, 2> take_receive_buffers(ScratchAllocator& memory, Index rows, Index columns,
                                                DType dtype) const {
    const AnyOutput first = take_rows(memory, rows, columns, dtype);
    return {first, dedicated() > 0 ? take_rows(memory, rows, columns, dtype) : first};
  }

  TransferEngine engine(int channel, DType dtype) const {
    return {call_, channel, wire_for(payload(), dtype)};
  }

  /// Sets the call's name for traces, and the statement on which the ranks must agree.
  void state(std::string name, const std::string& subject) {
    name_ = std::move(name);
    statement_ = name_ + " " + subject + describe(transfer_);
  }

  /// Sends all ranks this rank's number of rows, its number of groups and its pattern's counts, and
  /// waits for theirs.
  Result<Census> take_census(Index rows, Index groups, std::span<const Index> counts) {
    std::vector<Index> numbers{rows, groups};
    numbers.insert(numbers.end(), counts.begin(), counts.end());
    Census census;
    TILEWRIGHT_TRY(call_.exchange_numbers(statement_, numbers, [&](std::span<const Index> theirs) {
      census.add(theirs[0], theirs[1], theirs.subspan(2));
    }));
    if (census.all_groups() <= most_groups) return census;
    return invalid_value("the ranks have ", census.all_groups(),
                         " experts; they must have at most ", most_groups);
  }

  /// Takes the census, and checks the pattern against the `rows` of the array called `name`.
  Result<Census> take_census(const AnyPattern& pattern, std::string_view name, Index rows,
                             Index groups) {
    const std::span<const Index> counts = pattern.counts.value_or(std::span<const Index>());
    if (pattern.counts) TILEWRIGHT_TRY(AnyPattern::check_counts(counts, name, rows));
    Result<Census> census = take_census(rows, groups, counts);
    TILEWRIGHT_TRY(census.status());
    TILEWRIGHT_TRY(pattern.check(*census, rank(), rows));
    return census;
  }

  /// Cuts `traffic`, whose rows are of `dtype` before they are narrowed, into clusters.
  Result<Clusters> plan_clusters(const Traffic& traffic, Index columns, DType dtype,
                                 Work work) const {
    const Result<ClusterSize> cut =
        ClusterPlanner(traffic, columns, wire_for(payload(), dtype), transport().spans_hosts(),
                       call_.team().channels[0].message_bytes())
            .choose(work, transfer_.cluster);
    TILEWRIGHT_TRY(cut.status());
    return Clusters(traffic, columns, *cut);
  }

  /// Proposes the call to the other ranks, and runs `body` with `bytes` of scratch memory. `facts`
  /// describes the compute block for a trace.
  Status launch(Index bytes, FunctionRef<CallFacts()> facts,
                FunctionRef<Status(const Overlap&, std::byte*)> body) {
    tilewright::detail::Timeline link;
    const auto all_facts = [&] {
      CallFacts told = facts();
      told.name = name_;
      told.isa = name_of(isa_);
      told.link = transport().spans_hosts() ? &link : nullptr;
      return told;
    };
    Status outcome;
    const auto run = [&](const Workers& all, std::byte* memory) {
      const bool traced = all.timelines != nullptr;
      ThreadPool& engines = call_.team().engines;
      if (dedicated() > 0) engines.resize(dedicated());
      const Workers own{&engines, dedicated(), traced ? all.timelines + computing_.count : nullptr};
      transport().trace_link(traced ? &link : nullptr);
      const comm::detail::ScopeExit stop_tracing([&] { transport().trace_link(nullptr); });
      outcome = call_.propose(statement_);
      try {
        if (outcome.ok()) outcome = body({call_.team(), all.first(computing_.count), own}, memory);
      } catch (const tilewright::detail::Interrupted&) {
        outcome = transport().fail_own_rank("was interrupted");
      }
      if (outcome.ok()) outcome = call_.finish();
    };

    // The exchange has its own workspace, because a compute block may use the thread's. The extra
    // byte keeps the pointer from being null, which would ask `with_workers` for the thread's.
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
  /// An executor that reports only the workers that are not dedicated to communication.
  struct Computing final : Executor {
    Executor* all = nullptr;
    int count = 1;

    int concurrency() const override { return count; }
    void run(int tasks, TaskRef task) override { all->run(tasks, task); }
  };

  comm::detail::Transport& transport() const { return call_.transport(); }
  int dedicated() const { return static_cast<int>(transfer_.comm_workers); }

  comm::detail::Collective& call_;
  const Transfer& transfer_;
  Context context_;
  Isa isa_ = Isa::portable;
  Computing computing_;
  TransportPoller progress_{transport(), context_.chore};
  ProgressCallback chore_{progress_};
  std::string name_;
  std::string statement_;
};

}  // namespace tilewright::dist::detail
