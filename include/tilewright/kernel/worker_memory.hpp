#pragma once

#include <optional>
#include <vector>

#include "tilewright/core/interrupt.hpp"
#include "tilewright/kernel/item.hpp"
#include "tilewright/kernel/items.hpp"
#include "tilewright/kernel/tile.hpp"
#include "tilewright/runtime/scratch_allocator.hpp"
#include "tilewright/runtime/timeline.hpp"

namespace tilewright::kernel {
namespace detail {

/// A body is called for each item in up to three passes. Only the last touches memory.
enum class Pass : std::uint8_t {
  price,  ///< Estimates the time, from which the launch chooses its workers and schedule.
  plan,   ///< Checks every operation, plans the products and sizes the scratch memory.
  size,   ///< Replaces `plan` if there are samples, and only sizes the scratch memory.
  run,
};

using tilewright::detail::Refusal;

/// A stack allocator for one part of a worker's memory. Until it is given memory it only measures,
/// and returns addresses that must not be dereferenced.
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

  void release_to(Index used) {
    used_ = used;
    while (!live_.empty() && live_.back().end > used) live_.pop_back();
  }

  /// Returns a serial number for the last allocation, by which `is_live` tells if it was released.
  Index name_last() { return live_.emplace_back(Allocation{++serials_, used_}).serial; }
  bool is_live(Index serial) const {
    return std::ranges::binary_search(live_, serial, {}, &Allocation::serial);
  }

  bool holds(const void* address) const {
    const Index offset = reinterpret_cast<Index>(address) - first_;
    return offset >= 0 && offset <= used_;
  }

 private:
  struct Allocation {
    Index serial;
    Index end;
  };

  [[noreturn, gnu::cold]] void refuse() const {
    throw Refusal(invalid_value("the body asks for ", used_, " bytes of tiles, and has ", capacity_,
                                "; it must do the same operations each time that it is called"));
  }

  Index first_;
  Index capacity_ = Index{1} << 53;
  Index used_ = 0;
  Index most_used_ = 0;
  Index serials_ = 0;
  std::vector<Allocation> live_;
};

/// The total costs and counts of one item's operations.
struct Tally {
  double cycles = 0;
  double product_cycles = 0;  ///< The part of `cycles` in products, which workers could share.
  double products = 0;
  double operations = 0;
  double bytes = 0;
  Index states = 0;
  Index stagings = 0;
  bool combines = false;
  double weight_bytes = 0;  ///< All that it reads of a layer's weights, from cache or not.
  std::span<const std::byte> first_weights{};  ///< Those of its first product with packed weights.
};

/// Where a worker keeps the states of its items.
struct StateSlots {
  std::byte* own = nullptr;  ///< First the slot for whole blocks, then those that are carried.
  Index own_bytes = 0;
  const Items* shared = nullptr;  ///< It holds the slots of split blocks.
  Index shared_bytes = 0;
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
  Tile tile(Index rows, Index columns) {
    const RowMajor<f32> elements = take_floats(scratch_, rows, columns);
    return Access::tile(elements, pass_ == detail::Pass::plan ? scratch_.name_last() : 0);
  }

  /// Returns new scratch memory of any element type, to be stored to and then multiplied.
  View<void> buffer(Index rows, Index columns, DType dtype) {
    return View<void>(take_matrix(scratch_, rows, columns, dtype));
  }

  /// A list for the body's own bookkeeping, such as a number for each row. Unlike a tile, it may be
  /// read and written in every pass. It lasts as long as a tile that is made at the same place.
  template <class T>
  std::span<T> list(Index count) {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= alignof(Index),
                  "A list's elements must be trivially copyable, and aligned to at most 8 bytes.");
    require(count >= 0 && count < Index{1} << 40, "a list has ", count,
            " elements; it must have from 0 to 2^40");
    const Index bytes = count * bytes_of<T>;
    void* memory = scratch_.take(bytes);
    if (!is_running())
      memory =
          lists_.emplace_back(static_cast<std::size_t>(ceil_div(bytes, bytes_of<Index>))).data();
    return {static_cast<T*>(memory), static_cast<std::size_t>(count)};
  }

  /// Whether the launch is only asking how much memory one of its `samples` needs. The body may
  /// then skip loops that make no tiles.
  bool is_sizing() const { return pass_ == detail::Pass::size; }

  /// Whether the operations touch memory. If not, the launch is asking about them.
  bool is_running() const { return pass_ == detail::Pass::run; }

  /// A tile that belongs to the item's block and outlasts the item. Every piece of a block must ask
  /// for the same states, in the same order. Its values are unspecified unless the item continues.
  Tile state(Index rows, Index columns) {
    require(!tally_.combines, "an item must ask for its state before it calls combine");
    ++tally_.states;
    last_state_ = take_floats(state_, rows, columns);
    return Access::tile(last_state_);
  }

  /// Ends an item whose one `state` is a reduction over its depth. It is true for the one item that
  /// completes the block, and `state` then holds the whole block's result.
  ///
  /// If the block was split between workers, `merge(into, from)` first folds the pieces' states
  /// together in the order of their depths, so the result does not depend on which finished last.
  template <class Merge>
  [[nodiscard]] bool combine(const Tile& state, const Merge& merge) {
    const RowMajor<f32>& own = Access::elements(state);
    begin_combine(state);
    const Range slots = work_.slots;
    const auto in_slot = [&](Index distance) {
      const Index pitch = is_running() ? slots_.shared_bytes : Index{1} << 44;
      return Access::tile({own.data() + distance * pitch / bytes_of<f32>, own.layout()});
    };
    // Every merge has the same shapes, so checking one is enough. It is checked even if this block
    // is whole, so that a mistake shows at once, and not only at sizes that split the block.
    if (pass_ == detail::Pass::plan || is_sizing()) {
      for ([[maybe_unused]] const Range once : steps({0, 1}, 1)) merge(in_slot(1), in_slot(2));
    }
    if (slots.size == 0) return completes_;
    if (!is_running()) return true;
    if (!slots_.shared->is_last_to_arrive(slots)) return false;

    tracer_.enter(phase_ = Phase::reduce);
    const Tile first = in_slot(slots.begin - work_.slot);
    for (const Range later : steps(slots.part(1, slots.size), 1))
      merge(first, in_slot(later.begin - work_.slot));
    if (work_.slot != slots.begin)
      std::copy_n(Access::elements(first).data(), own.rows() * own.row_stride(), own.data());
    phase_ = Phase::epilogue;
    return true;
  }

  /// The pieces of a range, for a loop. The tiles that an iteration makes are freed at its end.
  class Steps {
   public:
    Steps begin() const { return {scratch_, range_, size_}; }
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

  template <class... Pieces>
  static void require(bool holds, const Pieces&... pieces) {
    if (!holds) [[unlikely]]
      throw detail::Refusal(invalid_value(pieces...));
  }

  static void require(const Status& status) { tilewright::detail::require_ok(status); }

  /// Allocates a matrix whose rows are an odd number of cache lines apart, to avoid set conflicts.
  static AnyOutput take_matrix(detail::Region& region, Index rows, Index columns, DType dtype) {
    const Index stride = padded_stride(rows, columns, dtype);
    return {region.take(rows * stride * element_bytes(dtype)), dtype,
            ArrayLayout(std::array{rows, columns}, std::array{stride, Index{1}})};
  }

  void begin_combine(const Tile& state) {
    const RowMajor<f32>& own = Access::elements(state);
    require(tally_.states == 1 && own.data() == last_state_.data() &&
                own.rows() == last_state_.rows() && own.columns() == last_state_.columns(),
            "combine must be given the item's only state, whole; keep all that is to be merged in "
            "columns of one state");
    require(!std::exchange(tally_.combines, true), "an item may call combine only once");
  }

  void require_live(const Tile& tile) const {
    require(
        Access::serial(tile) == 0 || scratch_.is_live(Access::serial(tile)),
        "a tile is used after the end of the step or the item that made it; make it outside the "
        "loop, and assign to it");
  }

  static RowMajor<f32> take_floats(detail::Region& region, Index rows, Index columns) {
    const Index stride = padded_stride(rows, columns, DType::f32);
    f32* const first = reinterpret_cast<f32*>(region.take(rows * stride * bytes_of<f32>));
    return row_major(first, rows, columns, stride);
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
  std::vector<std::vector<Index>> lists_;  ///< Backs `list` in passes with no workspace.
  RowMajor<f32> last_state_;
  bool completes_ = true;
};

namespace detail {

/// Gives a launch access to the internals of a worker, which a body must not use.
struct WorkerAccess {
  static void attach(WorkerMemory& worker, const Region& scratch, const StateSlots& slots,
                     tilewright::detail::Tracer tracer) {
    worker.scratch_ = scratch;
    worker.slots_ = slots;
    worker.tracer_ = tracer;
  }

  /// Prepares the worker for an item. Its state is in the slot that the schedule names, or for an
  /// InOrder, in the shared slot `given`.
  static void begin(WorkerMemory& worker, const schedule::WorkItem& work, const Item& item,
                    std::optional<Index> given) {
    worker.work_ = work;
    worker.continues_ = item.continues;
    worker.completes_ = item.is_last;
    worker.tally_ = {};
    worker.scratch_.release_to(0);
    worker.state_.release_to(0);
    worker.lists_.clear();
    if (!worker.is_running()) return;

    const StateSlots& slots = worker.slots_;
    if (work.slots.size > 0 && !given) given = work.slot;
    if (given) {
      worker.state_ = {slots.shared->slots() + *given * slots.shared_bytes, slots.shared_bytes};
    } else {
      const Index slot = item.is_first && item.is_last ? 0 : 1 + work.slot;
      worker.state_ = {slots.own + slot * slots.own_bytes, slots.own_bytes};
    }
  }

  static const Tally& tally(const WorkerMemory& worker) { return worker.tally_; }
  static Index scratch_bytes(const WorkerMemory& worker) { return worker.scratch_.most_used(); }

  /// Returns the size of the last item's states.
  static Index state_bytes(const WorkerMemory& worker) { return worker.state_.used(); }
};

}  // namespace detail
}  // namespace tilewright::kernel
