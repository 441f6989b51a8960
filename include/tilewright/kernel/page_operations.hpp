#pragma once

#include "tilewright/block/page_products.hpp"
#include "tilewright/kernel/paged_view.hpp"
#include "tilewright/kernel/tile_transfers.hpp"

namespace tilewright {
namespace kernel {
template <class TargetList>
class PageOperations;
}

/// The sizes of the products that a PageBuffer serves.
struct PageBufferOptions {
  Index rows;    ///< The most paged rows that are fetched at once.
  Index a_rows;  ///< The most rows of `a` in one product.

  /// Roughly how many rows of `a` in all are multiplied by each fetch. A few rows read the pages in
  /// place, and more share a packed copy.
  Index passing_rows;

  /// If this and the pages are both bf16, `a` may be rounded to bf16 for the CPU's bf16 units.
  DType a_type = DType::f32;
};

/// Rows of a PagedView to fetch.
struct PageSlice {
  Range rows{};

  /// To take them from the matrix that is so much further along the innermost batch axis, such as
  /// a later head's.
  Index matrix = 0;
};

/// Holds the rows of one PagedView that a worker has fetched, as the `b` of several products. It
/// lasts as long as a tile that is made at the same place.
class PageBuffer {
 public:
  /// Some of the fetched rows, as an operand.
  struct Part {
    const PageBuffer& buffer;
    Range rows;
    bool skips_zeros = false;

    Index height() const { return buffer.is_transposed() ? buffer.scratch_.columns : rows.size; }
    Index width() const { return buffer.is_transposed() ? rows.size : buffer.scratch_.columns; }

    /// Returns a part in which a zero of `a` masks out its row of `b`, even if that holds NaN or ∞.
    Part hidden_by_zeros(bool hidden = true) const { return {buffer, rows, hidden}; }
  };

  PageBuffer(const PageBuffer&) = delete;
  PageBuffer& operator=(const PageBuffer&) = delete;

  /// Returns some of the fetched rows. `rows` counts from the first of them, and must begin at a
  /// multiple of 16.
  Part part(Range rows) const {
    if (!is_fetched_)
      throw detail::Refusal(invalid_value("a page buffer is used before any fetch"));
    return {*this, detail::within(rows, loaded_.rows.size, "fetched rows")};
  }

  Part whole() const { return part({0, loaded_.rows.size}); }

  bool is_transposed() const { return scratch_.transposed; }

  /// Whether its products round `a` to bf16.
  bool rounds() const { return rounds_; }

 private:
  template <class TargetList>
  friend class kernel::PageOperations;

  /// `make_reader(*this)` constructs the reader in its storage.
  PageBuffer(const block::detail::PageScratch& scratch, const block::detail::PagedSource& source,
             Index a_rows, const Tile& memory, const auto& make_reader)
      : scratch_(scratch),
        source_(source),
        loaded_(source),
        next_(source),
        a_rows_(a_rows),
        memory_(memory) {
    make_reader(*this);
  }

  template <class Reader>
  void emplace(const auto&... arguments) {
    static_assert(sizeof(Reader) <= sizeof storage_ && std::is_trivially_destructible_v<Reader>);
    reader_ = new (storage_.data()) Reader(arguments..., scratch_);
  }

  block::detail::PageScratch scratch_;
  block::detail::PagedSource source_;
  block::detail::PagedRows loaded_;
  block::detail::PagedRows next_;
  Index a_rows_;
  Tile memory_;
  bool is_fetched_ = false;
  bool rounds_ = false;
  block::detail::PageReader* reader_ = nullptr;
  std::array<Index, 16> storage_;
};

namespace kernel {

/// The operations of a Worker that read paged rows.
template <class TargetList>
class PageOperations : public TileTransfers<TargetList> {
  using Base = TileTransfers<TargetList>;
  using Phase = tilewright::detail::Phase;

 public:
  /// Makes a buffer for the rows of a view.
  template <class T>
  PageBuffer page_buffer(const PagedView<T>& view, const PageBufferOptions& options) {
    return make_buffer<T>(source_of(view), options, false);
  }

  /// Makes a buffer whose `b` is the transpose of the fetched rows, as attention's keys need.
  template <class T>
  PageBuffer page_buffer(const Transposed<PagedView<T>>& view, const PageBufferOptions& options) {
    return make_buffer<T>(source_of(view.original), options, true);
  }

  /// Replaces the buffer's rows. `next` are the rows of the next fetch, which are prefetched.
  void fetch(PageBuffer& buffer, const PageSlice& slice, const PageSlice& next = {}) {
    this->require_live(buffer.memory_);
    require(slice.rows.size <= buffer.scratch_.rows, slice.rows.size,
            " rows are fetched; the buffer was made for ", buffer.scratch_.rows);
    select(buffer.source_, slice, buffer.loaded_);
    select(buffer.source_, next, buffer.next_);
    buffer.is_fetched_ = true;
    if (!this->is_running()) {
      const double elements = real(slice.rows.size) * real(buffer.scratch_.columns);
      this->tally_.cycles += tilewright::detail::fetch_cycles(elements, lanes_);
      this->tally_.bytes += elements * real(element_bytes(buffer.source_.values.dtype));
    }
    with_products(buffer, Phase::pack, [&](const auto& products) { products.load(buffer.next_); });
  }

 protected:
  using Base::elements, Base::require, Base::real, Base::lanes_;

  PageOperations(detail::Pass pass, Isa isa, bool batch_invariant)
      : Base(pass, isa), batch_invariant_(batch_invariant) {}
  ~PageOperations() = default;

  /// Sets `sums` to a × b, or adds that if `adds`, where `b` is fetched rows.
  void multiply_pages(const Tile& sums, const Tile& a, const PageBuffer::Part& b, bool adds) {
    const PageBuffer& buffer = b.buffer;
    if (this->pass_ == detail::Pass::plan) check_product(sums, a, b, adds);
    require(a.height() <= buffer.a_rows_, "matmul's a has ", a.height(),
            " rows; its b's buffer was made for ", buffer.a_rows_);
    if (a.height() == 0 || b.width() == 0) return;
    if (b.height() == 0) return adds ? void() : this->assign(sums, 0);

    with_products(buffer, Phase::multiply, [&](const auto& own) {
      if (buffer.is_transposed())
        return own.multiply_transposed(elements(a), b.rows, elements(sums));
      own.multiply(elements(a), b.rows, elements(sums), adds, b.skips_zeros);
    });
    this->count_products(a.height() * b.height() * b.width());
  }

 private:
  template <class T>
  PageBuffer make_buffer(const block::detail::PagedSource& source, const PageBufferOptions& options,
                         bool transposed) {
    using namespace block::detail;
    using tilewright::detail::Kinds;
    const PagedMatrix& like = source.values;
    constexpr Index most = Index{1} << 20;
    require(std::min(options.rows, options.a_rows) >= 0 &&
                std::max({options.rows, options.a_rows, like.columns()}) <= most,
            "a page buffer is for ", options.rows, "x", like.columns(), " elements and ",
            options.a_rows, " rows of a; each size must be from 0 to 2^20");
    require(tilewright::detail::check_type("a paged view", like.dtype, Kinds::cached));
    if constexpr (!std::is_void_v<T>) {
      require(like.dtype == dtype_of<T>, "a paged view is ", name_of(like.dtype), "; it must be ",
              name_of(dtype_of<T>));
    }

    const auto scratch_in = [&](tilewright::detail::ScratchAllocator& memory) {
      return PageScratch(options.rows, like, options.a_rows, transposed, batch_invariant_, memory);
    };
    tilewright::detail::ScratchAllocator counted;
    scratch_in(counted);
    const Tile memory = this->tile(1, counted.bytes() / bytes_of<f32>);
    tilewright::detail::ScratchAllocator own(reinterpret_cast<std::byte*>(elements(memory).data()));
    return {scratch_in(own), source, options.a_rows, memory, [&](PageBuffer& buffer) {
              TargetList::dispatch(this->isa_, [&]<class Target>(Target) {
                if constexpr (std::is_void_v<T>) {
                  with_stored(like.dtype, [&]<class U>(U) {
                    if constexpr (tilewright::detail::Cached<U>)
                      make_reader<Target, U>(buffer, options);
                  });
                } else {
                  make_reader<Target, T>(buffer, options);
                }
              });
            }};
  }

  template <class Target, class T>
  void make_reader(PageBuffer& buffer, const PageBufferOptions& options) const {
    using namespace block::detail;
    using Plain = arch::Plain<Target>;
    using Narrow =
        std::conditional_t<std::same_as<T, bf16>, typename Target::template AtomFor<bf16, bf16>,
                           arch::FloatAtom<Plain>>;
    const PagedMatrix& like = buffer.loaded_.values;
    const bool narrows = Narrow::depth > 1 && options.a_type == DType::bf16;
    const Index tile_rows = narrows ? Narrow::rows : arch::FloatAtom<Plain>::rows;
    // Only a packed copy rounds `a`, so in batch-invariant mode a few rows must use one too.
    if (options.passing_rows <= most_streaming_rows(tile_rows) && !(narrows && batch_invariant_) &&
        StreamingReader<Plain, T>::can_read(like, buffer.scratch_)) {
      return buffer.emplace<StreamingReader<Plain, T>>(like);
    }
    buffer.rounds_ = narrows;
    if (narrows) return buffer.emplace<PackingReader<Narrow, T>>();
    buffer.emplace<PackingReader<arch::FloatAtom<Plain>, T>>();
  }

  template <class Function>
  void with_products(const PageBuffer& buffer, Phase phase, const Function& function) {
    if (!this->is_running()) return;
    this->tracer_.enter(phase);
    tilewright::detail::on_target<TargetList>(this->isa_, [&]<class Target>(Target) {
      function(
          block::detail::PageProducts<Target>(*buffer.reader_, buffer.scratch_, buffer.loaded_));
    });
  }

  void select(const block::detail::PagedSource& source, const PageSlice& slice,
              block::detail::PagedRows& to) const {
    using tilewright::detail::within;
    source.select(within(slice.rows, source.rows.size, "rows"),
                  within({slice.matrix, 1}, source.matrices, "matrices").begin, to);
    if (this->pass_ == detail::Pass::plan) require(source.check_pages(slice.rows));
  }

  void check_product(const Tile& sums, const Tile& a, const PageBuffer::Part& b, bool adds) const {
    const bool transposed = b.buffer.is_transposed();
    this->require_live(b.buffer.memory_);
    this->require_shape("matmul's a", a, {a.height(), b.height()});
    this->require_shape("the tile of sums", sums,
                        {a.height(), transposed ? std::max(b.width(), sums.width()) : b.width()});
    require(!Base::overlap(sums, a), "the tile of sums overlaps a");
    require(b.rows.begin % tile::panel_width == 0, "b begins at fetched row ", b.rows.begin,
            "; it must begin at a multiple of 16");
    require(!transposed || !(adds || b.skips_zeros),
            "a product with transposed pages can only overwrite its sums, and hides nothing");
  }

  bool batch_invariant_;
};

}  // namespace kernel
}  // namespace tilewright
