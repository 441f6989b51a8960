#pragma once

#include "tilewright/arch/targets.hpp"
#include "tilewright/attention/block.hpp"
#include "tilewright/attention/sequence.hpp"
#include "tilewright/kernel/shares.hpp"
#include "tilewright/schedule/ragged.hpp"

namespace tilewright::kernel::detail {

/// One call's arguments. Each array has a matrix for each head, and a row for each token.
struct AttentionCall : block::detail::AttentionInputs {
  AnyOutput out;
  std::optional<AnyOutput> lse;
  std::optional<AnyArray> sinks;
  attention::Align align;
  attention::Window window;
  std::span<const attention::Sequence> sequences;

  Index heads() const { return out.layout().extent(2); }
  Index key_heads() const { return keys.values.layout().extent(2); }

  /// The query heads that share a key head are rows of one product, token by token.
  Index group() const { return heads() / std::max<Index>(key_heads(), 1); }

  block::detail::QueryRow row(Index sequence_number, Index key_head, Index number,
                              const block::detail::Scorer& scorer) const {
    const attention::Sequence& sequence = sequences.data()[sequence_number];
    const Index index = number / group();
    attention::Query query{sequence_number, key_head * group() + number % group(), index,
                           sequence.position(index, align), sequence.batch};
    query.batch[0] = query.head;
    return {query, scorer.keys(query, window.keys(query.position, sequence.keys.size))};
  }
};

/// Everything that has been decided. An item's batch is a sequence, its column its first key head,
/// and its K steps tiles of keys.
struct AttentionRecipe {
  block::detail::AttentionBlocking blocking;
  schedule::detail::RaggedStreamK schedule;
  int workers = 0;
  Index slot_rows = 0;  ///< Of the tallest block that is split.
};

/// A launch's workspace.
class AttentionMemory {
 public:
  AttentionMemory(const AttentionRecipe& recipe, std::byte* memory) : recipe_(recipe) {
    tilewright::detail::ScratchAllocator slot;
    tilewright::detail::ScratchAllocator scratch;
    take_slot(slot);
    static_cast<void>(block::detail::AttentionScratch(recipe.blocking, scratch));
    slot_bytes_ = slot.bytes();
    scratch_bytes_ = scratch.bytes();

    tilewright::detail::ScratchAllocator all(memory);
    arrivals_ = all.take<Index>(recipe.schedule.shared_slots());
    slots_ = all.take<std::byte>(recipe.schedule.shared_slots() * slot_bytes_);
    scratch_ = all.take<std::byte>(recipe.workers * scratch_bytes_);
    bytes_ = all.bytes();
  }

  Index bytes() const { return bytes_; }
  Index* arrivals() const { return arrivals_; }

  tile::detail::RunningRows slot(Index number, Index rows) const {
    tilewright::detail::ScratchAllocator own(slots_ + number * slot_bytes_);
    return take_slot(own).slice({0, rows});
  }

  block::detail::AttentionScratch scratch(int worker) const {
    tilewright::detail::ScratchAllocator own(scratch_ + worker * scratch_bytes_);
    return {recipe_.blocking, own};
  }

 private:
  tile::detail::RunningRows take_slot(tilewright::detail::ScratchAllocator& memory) const {
    return block::detail::take_running_rows(memory, recipe_.slot_rows, recipe_.blocking.value_size);
  }

  const AttentionRecipe& recipe_;
  Index slot_bytes_;
  Index scratch_bytes_;
  Index bytes_;
  Index* arrivals_;
  std::byte* slots_;
  std::byte* scratch_;
};

/// One worker's program: it runs the loop for each item that it claims, and finishes the blocks of
/// which it does the last piece. Storage is the keys' and values' type, or void for any.
template <class Storage, class Target>
class AttentionKernel {
  using Plain = arch::Plain<Target>;
  using QueryRows = block::detail::QueryRows;
  using Phase = tilewright::detail::Phase;

 public:
  /// Everything is borrowed.
  AttentionKernel(const AttentionCall& call, const AttentionRecipe& recipe,
                  const AttentionMemory& memory, const block::detail::Scorer& scorer, int worker,
                  tilewright::detail::Tracer tracer)
      : call_(call),
        blocking_(recipe.blocking),
        memory_(memory),
        scorer_(scorer),
        scratch_(memory.scratch(worker)),
        tracer_(tracer) {}

  void run(const schedule::WorkItem& item) const {
    const attention::Sequence& sequence = call_.sequences.data()[item.batch];
    const Range numbers = Range{0, sequence.queries.size * call_.group()}.part(
        item.row * blocking_.rows, blocking_.rows);
    const Range heads = Range{0, call_.key_heads()}.part(item.column, blocking_.heads);
    Index count = 0;
    for (Index head = heads.begin; head < heads.end(); ++head) {
      for (Index number = numbers.begin; number < numbers.end(); ++number)
        scratch_.rows[count++] = call_.row(item.batch, head, number, scorer_);
    }
    const QueryRows rows(scratch_.rows, scratch_.rows + count);

    const bool split = item.slots.size > 0;
    auto running = split ? memory_.slot(item.slot, count) : scratch_.running.slice({0, count});
    const auto runs = [&](block::detail::HeadKeys keys) {
      return sequence.key_run(keys.head, keys);
    };
    with_reader(numbers.size, runs, [&](block::detail::KeyValueReader& reader) {
      block::detail::AttentionLoop<Plain>(call_, blocking_, scratch_, scorer_, reader, runs,
                                          tracer_)
          .run(rows, sequence.queries.begin, heads, keys_of(item, sequence), running);
    });

    if (split) {
      if (!is_last_to_arrive(memory_.arrivals(), item.slots)) return;
      tracer_.enter(Phase::reduce);
      running = memory_.slot(item.slots.begin, count);
      for (Index slot = item.slots.begin + 1; slot < item.slots.end(); ++slot)
        running.template absorb<Plain>(memory_.slot(slot, count));
    }
    finish(rows, sequence.queries.begin, running);
  }

 private:
  /// The outer pieces reach to the sequence's ends, so a plan is right for any window and variant.
  Range keys_of(const schedule::WorkItem& item, const attention::Sequence& sequence) const {
    const bool first = item.slots.size == 0 || item.slot == item.slots.begin;
    const bool last = item.slots.size == 0 || item.slot + 1 == item.slots.end();
    const Index begin = first ? 0 : item.k_steps.begin * blocking_.keys;
    return {begin, (last ? sequence.keys.size : item.k_steps.end() * blocking_.keys) - begin};
  }

  void with_reader(Index rows, block::detail::KeyRuns runs,
                   FunctionRef<void(block::detail::KeyValueReader&)> use) const {
    const block::detail::KeySource keys{call_.keys.values, runs};
    const block::detail::KeySource values{call_.values.values, runs};
    const auto with = [&]<class T>(T) {
      const auto staged = [&]<class Atom>(Atom) {
        block::detail::StagingReader<Atom, T> reader(keys, values, blocking_, scratch_);
        use(reader);
      };
      using Streaming = block::detail::StreamingReader<Plain, T>;
      // Only staging rounds to bf16, so in batch-invariant mode few rows must be staged for it too.
      const bool in_order = blocking_.batch_invariant;
      const bool rounds =
          Target::template AtomFor<T, bf16>::depth > 1 && call_.queries.dtype() == DType::bf16;
      if (rows <= blocking_.streamed_rows && !(in_order && rounds) &&
          Streaming::can_read(keys.array, values.array, in_order)) {
        Streaming reader(keys, values, scratch_);
        return use(reader);
      }
      if constexpr (std::same_as<T, bf16>) {
        if (call_.queries.dtype() == DType::bf16)
          return staged(typename Target::template AtomFor<bf16, bf16>{});
      }
      staged(arch::FloatAtom<Plain>{});
    };
    if constexpr (std::is_void_v<Storage>) {
      with_stored(keys.array.dtype(), [&]<class T>(T) {
        if constexpr (!std::same_as<T, u8> && !std::same_as<T, i32>) with(T{});
      });
    } else {
      with(Storage{});
    }
  }

  void finish(QueryRows rows, Index first_row, const tile::detail::RunningRows& running) const {
    tracer_.enter(Phase::epilogue);
    block::detail::for_each_row_of(
        call_.out, rows, first_row, [&](Index number, const tile::OutputRow& out) {
          const attention::Query& query = rows.data()[number].query;
          if (call_.sinks)
            running.count<Plain>(number, call_.sinks->first_at({{}, {0, 1}, {query.head, 1}}), 1);
          running.write_mean<Plain>(number, out);
          if (call_.lse) {
            write_element(
                call_.lse->at<f32>({query.batch, {first_row + query.index, 1}, {0, 1}}).data(),
                running.log_sum_exp(number));
          }
        });
  }

  const AttentionCall& call_;
  const block::detail::AttentionBlocking& blocking_;
  const AttentionMemory& memory_;
  const block::detail::Scorer& scorer_;
  block::detail::AttentionScratch scratch_;
  tilewright::detail::Tracer tracer_;
};

}  // namespace tilewright::kernel::detail
