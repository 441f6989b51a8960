#pragma once

#include "tilewright/aicore/launch/cube_operations.hpp"
#include "tilewright/aicore/launch/normalized_rows.hpp"
#include "tilewright/device/worker.hpp"

namespace tilewright::aicore {

class Kernel;

namespace detail {

/// What the workers of one kernel share.
struct SharedByWorkers {
  GlobalArrays arrays;
  std::map<Index, AnyOutput> slots{};  ///< The states of each split block, by its first slot.

  /// The CPU's weights that bodies have used, by their address, rows and columns; and if they are
  /// plain, by their type and strides.
  std::map<std::pair<const void*, std::array<Index, 6>>, Weights> weights{};
};

}  // namespace detail

/// What the body of a launch computes with on a chip: one cube core and its two vector cores. It
/// has the operations of docs/tile_operations.md, and only notes them down for a Kernel to record.
class Worker : public detail::CubeOperations {
  using Handle = detail::Handle;
  using Operand = detail::Operand;

 public:
  /// The cube reads pages where they lie, so this only remembers which were fetched.
  class PageBuffer {
   public:
    struct Part {
      const PageBuffer& buffer;
      Range rows;
      bool skips_zeros = false;

      Index height() const {
        return buffer.is_transposed_ ? buffer.source_.values.columns() : rows.size;
      }
      Index width() const {
        return buffer.is_transposed_ ? rows.size : buffer.source_.values.columns();
      }

      Part hidden_by_zeros(bool hidden = true) const { return {buffer, rows, hidden}; }
    };

    Part part(Range rows) const {
      return {*this, tilewright::detail::within(rows, loaded_.rows.size, "fetched rows")};
    }
    Part whole() const { return part({0, loaded_.rows.size}); }
    bool is_transposed() const { return is_transposed_; }
    bool rounds() const { return source_.values.dtype != DType::f32; }

   private:
    friend class Worker;

    PageBuffer(const block::detail::PagedSource& source, bool is_transposed)
        : source_(source), loaded_{source.values, {}, {}}, is_transposed_(is_transposed) {
      require(is_element(source.values.dtype) && !source.has_scales(), "the pages are ",
              name_of(source.values.dtype),
              "; on a chip they must be f16, bf16 or f32, without scales");
    }

    block::detail::PagedSource source_;
    block::detail::PagedRows loaded_;
    bool is_transposed_;
  };

  Worker(detail::SharedByWorkers& shared, Index card, const Chip& chip)
      : CubeOperations(shared.arrays, card, chip), shared_(shared) {}

  Handle matmul(const auto& a, const auto& b) {
    const Handle sums = tile(a.height(), b.width());
    update(sums, a, b, false);
    return sums;
  }

  void matmul_into(const Handle& sums, const auto& a, const auto& b) { update(sums, a, b, false); }
  void matmul_add(const Handle& sums, const auto& a, const auto& b) { update(sums, a, b, true); }

  /// Rows are copied only if they are gathered or go through a norm. They keep their type.
  template <class T>
  tilewright::Staged stage(const View<T>& from, const StageOptions& options = {}) {
    const Index rows = options.rows ? options.rows->size : from.height();
    const AnyOutput shape(nullptr, from.dtype(), ArrayLayout(std::array{rows, from.width()}));
    if (options.rows || options.prologue) {
      if (options.prologue) require(options.prologue->check(shape, shape));
      const auto& span = tilewright::detail::TileAccess::span(from);
      const auto x = View<const void>(span.array).rows(span.rows).columns(span.columns);
      const View<void> copy =
          buffer(rows, from.width(), is_element(from.dtype()) ? from.dtype() : DType::f32);
      detail::NormalizedRows(*this, x, options.rows, detail::norm_of(options.prologue)).store(copy);
      staged_ = operand_of(copy, false);
    } else {
      staged_ = operand_of(from, false);
    }
    return {shape, ++stagings_};
  }

  template <class T>
  PageBuffer page_buffer(const PagedView<T>& view, const PageBufferOptions& /*options*/) {
    return {source_of(view), false};
  }

  template <class T>
  PageBuffer page_buffer(const Transposed<PagedView<T>>& view,
                         const PageBufferOptions& /*options*/) {
    return {source_of(view.original), true};
  }

  static void fetch(PageBuffer& buffer, const PageSlice& slice, const PageSlice& /*next*/ = {}) {
    using tilewright::detail::within;
    const auto& source = buffer.source_;
    source.select(within(slice.rows, source.rows.size, "rows"),
                  within({slice.matrix, 1}, source.matrices, "matrices").begin, buffer.loaded_);
    require(source.check_pages(slice.rows));
  }

  /// The pieces of a split block store their states in GM. After a barrier, the core that had the
  /// last piece merges them, and does the rest of its item.
  template <class Merge>
  [[nodiscard]] bool combine(const Handle& state, const Merge& merge) {
    begin_combine(state);
    const Range slots = work_.slots;
    if (slots.size == 0) return item_.is_last;
    const auto [found, is_new] = shared_.slots.try_emplace(slots.begin);
    if (is_new) {
      found->second =
          arrays_.allocate("the states of a split block", DType::f32,
                           ArrayLayout(std::array{slots.size, state.height(), state.width()}));
    }
    const View<void> all = view(found->second);
    store(all.matrix(work_.slot - slots.begin), state);
    if (!item_.is_last) return false;
    defer();
    load_into(state, all.matrix(0));
    for (const Range later : steps({1, slots.size - 1}, 1))
      merge(state, load(all.matrix(later.begin)));
    return true;
  }

 private:
  friend class Kernel;

  using CubeOperations::factor_of;

  Factor factor_of(const tilewright::Staged& a) const {
    require(a.number_ == stagings_, "a was staged before other rows were, which replaced it");
    return {staged_};
  }

  Factor factor_of(const PageBuffer::Part& b) {
    const block::detail::PagedMatrix& pages = b.buffer.loaded_.values;
    const auto& [page, table, extent] = pages.layout.mode<0>();
    const Range all = b.buffer.loaded_.rows.part(b.rows.begin, b.rows.size);
    std::vector<Range> runs;
    for (Index row = all.begin; row < all.end(); row += pages.rows_to_page_end(row)) {
      runs.push_back(
          {table.table[row / page.extent * table.table_stride] * page.extent + row % page.extent,
           std::min(pages.rows_to_page_end(row), all.end() - row)});
    }
    const AnyArray pool(
        pages.data, pages.dtype,
        ArrayLayout(std::array{b.buffer.source_.pool_pages, page.extent, pages.columns()},
                    std::array{table.stride, page.stride, pages.column_stride()}));
    const Operand rows = external(arrays_.place(pool, false, card_), runs, {0, pages.columns()});
    return {b.buffer.is_transposed_ ? rows.transposed() : rows, std::nullopt, b.skips_zeros};
  }

  void check_product(const Handle& sums, const auto& a, const auto& b) const {
    require(a.width() == b.height(), "matmul's a is ", a.height(), "x", a.width(), " and its b is ",
            b.height(), "x", b.width(), "; a's columns must be as many as b's rows");
    require_shape("the tile of sums", sums, {a.height(), b.width()});
  }

  template <class A, class B>
  void update(const Handle& sums, const A& a, const B& b, bool adds) {
    if constexpr (std::same_as<B, PageBuffer::Part>) {
      if (b.buffer.is_transposed_ && sums.width() > b.width()) {  // The further columns are lost.
        discard(sums);
        return update(sums.columns({0, b.width()}), a, b, adds);
      }
    }
    check_product(sums, a, b);
    const Factor left = factor_of(a);
    multiply_factors(sums, left, factor_of(b), adds);
  }

  /// A body's activations stay floats, whatever the weights' format.
  template <class A, class Kind>
  void update(const Handle& sums, const A& a, const TransposedWeights<Kind>& b, bool adds) {
    check_product(sums, a, b);
    const auto [whole, depth, columns] = parts_of(b);
    multiply_weights(sums, factor_of(a), weights_for(whole), columns, depth, adds);
  }

  const Weights& weights_for(const WeightView& given) {
    using Key = decltype(shared_.weights)::key_type;
    const Key key = visit_source(given, [&]<class Source>(const Source& source, Range rows) {
      if constexpr (std::same_as<Source, AnyArray>) {
        return Key{source.data(),
                   {rows.begin, given.n(), given.k(), static_cast<Index>(source.dtype()),
                    source.layout().stride(0), source.layout().stride(1)}};
      } else {
        return Key{source.memory({}).data(), {rows.begin, given.n(), given.k()}};
      }
    });
    if (const auto found = shared_.weights.find(key); found != shared_.weights.end())
      return found->second;
    Result<Weights> made = weights_for_chip(given);
    require(made.status());
    return shared_.weights.emplace(key, std::move(*made)).first->second;
  }

  void begin(const schedule::WorkItem& work, const Item& item) {
    item_ = item;
    const bool needs_no_slot = (item.is_first && item.is_last) || work.slots.size > 0;
    begin_item(work, item, needs_no_slot ? -1 : work.slot);
  }

  /// Puts off the rest of the item's nodes until `resume`.
  void defer() { deferred_from_ = flow_.order.size(); }

  void end() {
    if (const auto first = std::exchange(deferred_from_, std::nullopt)) {
      deferred_.insert(deferred_.end(), flow_.order.begin() + static_cast<Index>(*first),
                       flow_.order.end());
      flow_.order.resize(*first);
    }
  }

  void resume() {
    flow_.order.insert(flow_.order.end(), deferred_.begin(), deferred_.end());
    deferred_.clear();
  }

  detail::SharedByWorkers& shared_;
  Item item_{};
  Operand staged_;
  Index stagings_ = 0;
  std::optional<std::size_t> deferred_from_;
  std::vector<int> deferred_;
};

}  // namespace tilewright::aicore
