#pragma once

#include <optional>

#include "tilewright/core/interrupt.hpp"
#include "tilewright/kernel/item.hpp"
#include "tilewright/kernel/shares.hpp"
#include "tilewright/kernel/tile.hpp"
#include "tilewright/runtime/scratch_allocator.hpp"
#include "tilewright/runtime/timeline.hpp"

namespace tilewright::kernel {
namespace detail {

/// A body is called for each item in up to three passes. Only the last touches memory.
enum class Pass : std::uint8_t {
  price,  ///< Estimates the time, from which the launch chooses its workers and schedule.
  plan,   ///< Checks every operation, plans the products and sizes the scratch memory.
  run,
};

/// Unwinds a body whose operation is refused. The launch returns the status.
struct Refusal {
  Status status;
};

/// One part of a worker's memory, dealt out as a stack. Until it is given memory it only measures,
/// with addresses that must not be followed.
class Region {
 public:
  /// Each region that measures needs its own `number`, so that their addresses differ.
  explicit Region(Index number) : first_((Index{1} << 60) + (number << 54)) {}
  Region(std::byte* memory, Index bytes)
      : first_(reinterpret_cast<Index>(memory)), capacity_(bytes) {}

  std::byte* take(Index bytes) {
    const Index offset = std::exchange(used_, used_ + round_up(bytes, cache_line_bytes));
    if (used_ > capacity_) refuse();
    most_used_ = std::max(most_used_, used_);
    return reinterpret_cast<std::byte*>(first_ + offset);  // NOLINT(*-no-int-to-ptr)
  }

  Index used() const { return used_; }
  Index most_used() const { return most_used_; }
  void release_to(Index used) { used_ = used; }

  bool holds(const void* address) const {
    const Index offset = reinterpret_cast<Index>(address) - first_;
    return offset >= 0 && offset <= used_;
  }

 private:
  [[noreturn, gnu::cold]] void refuse() const {
    throw Refusal{invalid_value("the body asks for ", used_, " bytes of tiles, and has ", capacity_,
                                "; it must do the same operations each time that it is called")};
  }

  Index first_;
  Index capacity_ = Index{1} << 53;
  Index used_ = 0;
  Index most_used_ = 0;
};

/// What the operations of one item add up to.
struct Tally {
  double cycles = 0;
  double product_cycles = 0;  ///< The part of those that several workers could share.
  double products = 0;
  double operations = 0;
  double bytes = 0;
  bool has_state = false;
  bool combines = false;
};

/// Where the states of a launch's items are, each in a slot of `bytes`.
struct StateSlots {
  std::byte* own = nullptr;  ///< First the slot for whole blocks, then those that are carried.
  std::byte* shared = nullptr;
  Index* arrivals = nullptr;
  Index bytes = 0;
};

struct WorkerAccess;

}  // namespace detail

/// The part of a Worker that holds its tiles, and the state of its item.
class WorkerMemory {
  using Access = tilewright::detail::TileAccess;

 public:
  WorkerMemory(const WorkerMemory&) = delete;
  WorkerMemory& operator=(const WorkerMemory&) = delete;

  /// A new tile, whose values are unspecified.
  Tile tile(Index rows, Index columns) { return take_tile(scratch_, rows, columns); }

  /// Likewise of any element type, to be stored to and then multiplied.
  View<void> buffer(Index rows, Index columns, DType dtype) {
    return View<void>(take_matrix(scratch_, rows, columns, dtype));
  }

  /// A tile that belongs to the item's block and outlasts the item. Every piece of a block must ask
  /// for the same states, in the same order. Its values are unspecified unless the item continues.
  Tile state(Index rows, Index columns) {
    tally_.has_state = true;
    return take_tile(state_, rows, columns);
  }

  /// Ends an item whose `state` is a reduction over its depth. It gives the whole block's result to
  /// the one item that completes the block, and nothing to the others.
  ///
  /// If the block was split between workers, `merge(into, from)` first folds the pieces' states
  /// together in the order of their depths, so the result does not depend on which finished last.
  template <class Merge>
  std::optional<Tile> combine(const Tile& state, const Merge& merge) {
    require(state_.holds(Access::elements(state).data()), "combine needs a tile from `state`");
    require(!std::exchange(tally_.combines, true), "an item may call combine only once");
    const Range slots = work_.slots;
    if (slots.size == 0) return completes_ ? std::optional(state) : std::nullopt;
    if (is_running() && !detail::is_last_to_arrive(slots_.arrivals, slots)) return std::nullopt;

    tracer_.enter(Phase::reduce);
    phase_ = Phase::reduce;
    const auto in_slot = [&](Index slot) {
      const RowMajor<f32>& own = Access::elements(state);
      const Index pitch = is_running() ? slots_.bytes : Index{1} << 40;
      return Access::tile({own.data() + (slot - work_.slot) * pitch / bytes_of<f32>, own.layout()});
    };
    // Every merge has the same shapes, so one of them is enough for planning.
    const Range later = slots.part(1, is_running() ? slots.size : 1);
    for ([[maybe_unused]] const Range step : steps(later, 1))
      merge(in_slot(slots.begin), in_slot(step.begin));
    phase_ = Phase::epilogue;
    return in_slot(slots.begin);
  }

  /// The pieces of a range, for a loop. The tiles that one turn makes are freed at its end.
  class Steps {
   public:
    Steps begin() const { return *this; }
    static std::default_sentinel_t end() { return {}; }
    bool operator==(std::default_sentinel_t /*end*/) const { return done_ >= range_.size; }
    Range operator*() const { return range_.part(done_, size_); }

    void operator++() {
      scratch_.release_to(used_);
      done_ += size_;
      tilewright::detail::poll_interrupt();
    }

   private:
    friend class WorkerMemory;
    Steps(detail::Region& scratch, Range range, Index size)
        : scratch_(scratch), used_(scratch.used()), range_(range), size_(size) {}

    detail::Region& scratch_;
    Index used_;
    Range range_;
    Index size_;
    Index done_ = 0;
  };

  Steps steps(Range range, Index size) {
    require(size > 0, "a step's size is ", size, "; it must be positive");
    return {scratch_, range, size};
  }

 protected:
  using Phase = tilewright::detail::Phase;

  explicit WorkerMemory(detail::Pass pass) : pass_(pass) {}
  ~WorkerMemory() = default;

  bool is_running() const { return pass_ == detail::Pass::run; }

  template <class... Pieces>
  static void require(bool holds, const Pieces&... pieces) {
    if (!holds) [[unlikely]]
      throw detail::Refusal{invalid_value(pieces...)};
  }

  static void require(const Status& status) {
    if (!status.ok()) [[unlikely]]
      throw detail::Refusal{status};
  }

  /// Its rows are an odd number of cache lines apart, so that they share no cache sets.
  static AnyOutput take_matrix(detail::Region& region, Index rows, Index columns, DType dtype) {
    const Index stride = padded_stride(rows, columns, dtype);
    return {region.take(rows * stride * element_bytes(dtype)), dtype,
            ArrayLayout(std::array{rows, columns}, std::array{stride, Index{1}})};
  }

  static Tile take_tile(detail::Region& region, Index rows, Index columns) {
    const Index stride = padded_stride(rows, columns, DType::f32);
    f32* const first = reinterpret_cast<f32*>(region.take(rows * stride * bytes_of<f32>));
    return Access::tile(row_major(first, rows, columns, stride));
  }

  detail::Pass pass_;
  detail::Region scratch_{0};
  detail::Region state_{1};
  detail::Tally tally_;
  schedule::WorkItem work_;
  bool continues_ = false;
  tilewright::detail::Tracer tracer_;
  Phase phase_ = Phase::epilogue;  ///< What a trace calls the element-wise operations.

 private:
  friend struct detail::WorkerAccess;

  static Index padded_stride(Index rows, Index columns, DType dtype) {
    const bool fits = static_cast<double>(rows) * static_cast<double>(columns) < 0x1p40;
    require(rows >= 0 && columns >= 0 && fits, "a tile is ", rows, "x", columns,
            "; its sizes must be at least 0, and it must have fewer than 2^40 elements");
    return tilewright::detail::odd_line_stride(columns, dtype);
  }

  detail::StateSlots slots_;
  bool completes_ = true;
};

namespace detail {

/// What a launch does with a worker, and a body does not.
struct WorkerAccess {
  static void attach(WorkerMemory& worker, const Region& scratch, const StateSlots& slots,
                     tilewright::detail::Tracer tracer) {
    worker.scratch_ = scratch;
    worker.slots_ = slots;
    worker.tracer_ = tracer;
  }

  /// Readies the worker for an item. Its state is in shared slot `given`, if there is one, and
  /// otherwise where the schedule says.
  static Item begin(WorkerMemory& worker, const schedule::WorkItem& work, const Tiling& tiling,
                    std::optional<Index> given = std::nullopt) {
    Item item = Item::of(work, tiling);
    item.continues = worker.continues_ = item.continues && !given;
    worker.work_ = work;
    worker.completes_ = item.depth.end() == tiling.depth.size;
    worker.tally_ = {};
    worker.scratch_.release_to(0);
    worker.state_.release_to(0);
    if (!worker.is_running()) return item;

    const StateSlots& slots = worker.slots_;
    const bool is_whole = item.depth.size == tiling.depth.size;
    if (work.slots.size > 0 && !given) given = work.slot;
    worker.state_ = {given ? slots.shared + *given * slots.bytes
                           : slots.own + (is_whole ? 0 : 1 + work.slot) * slots.bytes,
                     slots.bytes};
    return item;
  }

  static const Tally& tally(const WorkerMemory& worker) { return worker.tally_; }
  static Index scratch_bytes(const WorkerMemory& worker) { return worker.scratch_.most_used(); }
  static Index state_bytes(const WorkerMemory& worker) { return worker.state_.most_used(); }
};

}  // namespace detail
}  // namespace tilewright::kernel
