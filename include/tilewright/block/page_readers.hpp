#pragma once

#include "tilewright/arch/targets.hpp"
#include "tilewright/block/pages.hpp"
#include "tilewright/runtime/scratch_allocator.hpp"
#include "tilewright/tile/multiply_bf16.hpp"
#include "tilewright/tile/multiply_streamed.hpp"
#include "tilewright/tile/pack.hpp"

// How paged rows, such as a tile of keys or values, reach the GEMM's multiplies as their B.

namespace tilewright::block::detail {

/// Up to this many rows of A read the pages in place. More rows share a packed copy.
constexpr Index most_streaming_rows(Index register_tile_rows) { return 2 * register_tile_rows; }

/// Paged rows that follow each other in memory.
struct StreamedRun {
  Range numbers;  ///< Counted from the first row that was loaded.
  Index room;     ///< The rows that may be read, from its first row to the end of the page.
  const void* first;
  Index row_stride;
};

/// How many runs ahead the StreamingReader prefetches.
inline constexpr Index runs_ahead = tile::Lines::streams;

/// The sizes of the products with paged rows, and their scratch memory.
struct PageScratch {
  Index rows;       ///< The most that are loaded at once.
  Index columns;    ///< The width of a paged row.
  bool transposed;  ///< Whether B is their transpose.
  bool in_order;    ///< Whether each sum must be one chain, so that all readers give the same bits.

  StreamedRun* runs;
  std::byte* panels;
  RowMajor<f32> gathered;  ///< Room to gather 16 paged rows.
  RowMajor<f32> scales;    ///< The loaded rows' scales, as one row.
  RowMajor<f32> scaled;    ///< A times the scales.
  RowMajor<f32> narrowed;  ///< A, in the atom's type.
  RowMajor<f32> product;   ///< A product that is checked before it is added to the sums.
  std::byte* collected;    ///< Room for a copy of the loaded rows, if each may be a page.

  PageScratch(Index most_rows, const PagedMatrix& like, Index a_rows, bool turned, bool one_chain,
              tilewright::detail::ScratchAllocator& memory)
      : rows(round_up(most_rows, tile::panel_width)),
        columns(like.columns()),
        transposed(turned),
        in_order(one_chain),
        runs(memory.take<StreamedRun>(rows + 2 * runs_ahead)),
        panels(memory.take<std::byte>(turned ? tile::packed_bytes<f32, 1>(columns + 1, rows)
                                             : tile::packed_bytes<f32, 1>(rows, columns))),
        gathered(memory.take_floats(tile::panel_width, columns)),
        scales(memory.take_floats(1, rows)),
        scaled(memory.take_floats(turned ? 0 : a_rows, rows)),
        narrowed(memory.take_floats(a_rows, turned ? columns : rows)),
        product(memory.take_floats(turned ? 0 : a_rows, columns)),
        collected(memory.take<std::byte>(
            like.has_row_pages() ? rows * columns * element_bytes(like.dtype) : 0)) {}
};

/// The part of a product with paged rows that knows their type and the atom.
class PageReader {
 public:
  /// Loads `own`. `next` may be prefetched. The memory of both is borrowed until the next load.
  virtual void load(const PagedRows& own, const PagedRows& next) = 0;

  /// Multiplies `a` by a part of the loaded rows, which begins at a panel. If B is their transpose,
  /// `sums` may be wider than the part, and the rest of it may be overwritten.
  virtual void multiply(const RowMajor<const f32>& a, Range part, const RowMajor<f32>& sums,
                        tile::Update update) = 0;

 protected:
  ~PageReader() = default;
};

/// The reader for many rows of A. It packs the loaded rows into panels, which all of A shares.
template <arch::Atom Atom, Stored T>
class PackingReader final : public PageReader {
  using Operand = typename Atom::Operand;
  using Plain = arch::Plain<typename Atom::Target>;

 public:
  explicit PackingReader(const PageScratch& scratch)
      : scratch_(scratch),
        panels_(tile::packed_panels<Atom::depth>(
            reinterpret_cast<Operand*>(scratch.panels),
            scratch.transposed ? scratch.columns : scratch.rows,
            scratch.transposed ? scratch.rows : scratch.columns)) {}

  /// Each piece that is packed begins at a panel, so shorter runs are gathered first.
  void load(const PagedRows& own, const PagedRows& /*next*/) override {
    loaded_ = own.rows.size;
    for (Index done = 0; done < loaded_;) {
      const Range rest = own.rows.part(done, loaded_);
      const Matrix<const T> run = own.values.run<T>(rest);
      Index count = run.rows() == rest.size ? rest.size : round_down(run.rows(), tile::panel_width);
      if (count > 0) {
        pack(Matrix<const T>(run.slice_rows({0, count})), done);
      } else {
        count = std::min(rest.size, tile::panel_width);
        const RowMajor<f32> gathered = scratch_.gathered.slice_rows({0, count});
        own.values.for_each_run<T>(rest.part(0, count), [&](const auto& part, Index row) {
          tile::copy<Plain>(part, gathered.slice_rows({row, part.rows()}));
        });
        pack(Matrix<const f32>(gathered), done);
      }
      done += count;
    }
  }

  void multiply(const RowMajor<const f32>& a, Range part, const RowMajor<f32>& sums,
                tile::Update update) override {
    if (!scratch_.transposed) return multiply(a, panels_.slice_rows(part), sums, update);
    // Computing extra columns costs less than the narrow register tiles that a remainder needs.
    const Index granule = std::max(tile::tile_width<Atom> / 2, tile::panel_width);
    part.size = std::min({round_up(part.size, granule), sums.columns(),
                          round_up(loaded_, tile::panel_width) - part.begin});
    multiply(a, panels_.slice_columns(part), sums.slice_columns({0, part.size}), update);
  }

 private:
  template <class U>
  void pack(const Matrix<const U>& run, Index first) const {
    const Range own{first, run.rows()};
    tile::pack<Plain>(scratch_.transposed ? Matrix<const U>(run.transposed()) : run,
                      scratch_.transposed ? panels_.slice_columns(own) : panels_.slice_rows(own));
  }

  void multiply(const RowMajor<const f32>& a, const tile::Panels<const Operand, Atom::depth>& b,
                const RowMajor<f32>& sums, tile::Update update) const {
    tile::Lookahead ahead;
    if constexpr (Atom::depth == 1) {
      tile::multiply<Atom>(a, b, sums, update, ahead);
    } else {
      const auto narrow = row_major(reinterpret_cast<Operand*>(scratch_.narrowed.data()), a.rows(),
                                    a.columns(), scratch_.narrowed.row_stride());
      tile::pack<typename Atom::Target>(Matrix<const f32>(a), tile::as_panels(narrow));
      // A matrix unit's rounding depends on where a part begins, and so on the other rows.
      using tile::detail::Bf16Unit;
      tile::detail::multiply_bf16<Atom>(narrow, b, sums, update,
                                        scratch_.in_order ? Bf16Unit::vectors : Bf16Unit::fastest,
                                        ahead);
    }
  }

  const PageScratch& scratch_;
  tile::Panels<Operand, Atom::depth> panels_;
  Index loaded_ = 0;
};

/// The reader for few rows of A. It multiplies runs in place while it prefetches later ones.
template <class Target, Stored T>
class StreamingReader final : public PageReader {
 public:
  StreamingReader(const PagedMatrix& like, const PageScratch& scratch)
      : scratch_(scratch),
        runs_(scratch.runs),
        by_columns_(is_by_columns(like, scratch)),
        column_stride_(like.column_stride()) {}

  /// A transposed B that is stored by rows takes dot products, which do not sum in order.
  static bool can_read(const PagedMatrix& like, const PageScratch& scratch) {
    if (is_by_columns(like, scratch)) return true;
    return like.column_stride() == 1 && (!scratch.transposed || (Element<T> && !scratch.in_order));
  }

  [[gnu::flatten]] void load(const PagedRows& own, const PagedRows& next) override {
    count_ = 0;
    add_runs(own, own.rows.size);
    own_ = count_;
    add_runs(next, 2 * runs_ahead);
  }

  void multiply(const RowMajor<const f32>& a, Range part, const RowMajor<f32>& sums,
                tile::Update update) override {
    for_each_group(part, sums.columns(), [&](Range own, const Group& b, const tile::Lines& later) {
      if (!scratch_.transposed) {
        tile::detail::multiply_streamed<Target>(
            a.slice_columns(own), b, sums,
            std::exchange(update, tile::detail::update_for(scratch_.in_order)), later);
      } else if (by_columns_) {
        tile::detail::multiply_streamed<Target>(a, b, sums.slice_columns(own), update, later);
      } else if constexpr (Element<T>) {
        tile::detail::multiply_streamed_along_k<Target>(a, b, sums.slice_columns(own), later);
      }
    });
  }

 private:
  using Group = tile::detail::PageGroup<T>;

  static constexpr Index longest_run = 2 * tile::panel_width;

  /// Whether a vector of B is one element of several paged rows, which lie side by side.
  static bool is_by_columns(const PagedMatrix& like, const PageScratch& scratch) {
    return scratch.transposed && like.page().stride == 1;
  }

  void add_runs(const PagedRows& source, Index most) {
    for (Index done = 0; most > 0 && done < source.rows.size; --most) {
      const Range wanted = source.rows.part(done, longest_run - done % longest_run);
      const Matrix<const T> run = source.values.run<T>(wanted);
      runs_[count_++] = {{done, run.rows()},
                         source.values.rows_to_page_end(wanted.begin),
                         run.data(),
                         run.row_stride()};
      done += run.rows();
    }
  }

  /// Calls `function(its place in the part, group, later)` for groups of runs. Four runs prefetch
  /// the next four side by side, because memory delivers less to a single stream.
  template <class Function>
  [[gnu::flatten]] void for_each_group(Range part, Index most_columns,
                                       const Function& function) const {
    const auto as_stored = [&](const T* first, Index count, const StreamedRun& run) {
      return by_columns_ ? row_major(first, scratch_.columns, count, column_stride_)
                         : row_major(first, count, scratch_.columns, run.row_stride);
    };
    const auto start = [&](Index number) {
      return static_cast<const T*>(runs_[std::min(number, count_ - 1)].first);
    };
    for (Index i = 0, count = 0; i < own_; i += count) {
      Range own = intersection(runs_[i].numbers, part);
      count = group_size(i, own, part);
      if (own.size == 0) continue;
      if (by_columns_ && own.end() == part.end()) {
        // Filling the last panel, as far as the page allows, costs less than a remainder does.
        const Index width = std::min(round_up(part.size, tile::panel_width), most_columns);
        own.size = std::min(part.begin + width, runs_[i].numbers.begin + runs_[i].room) - own.begin;
      }
      // The last loaded runs may be fewer than four, and still prefetch as many.
      const Index next = std::min(round_down(i, runs_ahead) + runs_ahead, own_);
      const Range quarters{i % runs_ahead, i + count == next ? runs_ahead - i % runs_ahead : count};
      tile::Lines later{};
      if (next < count_) {
        later = tile::Lines::of_four(as_stored(start(next), runs_[next].numbers.size, runs_[next]),
                                     {start(next + 1), start(next + 2), start(next + 3)}, quarters);
      }
      const T* const first = start(i) + (own.begin - runs_[i].numbers.begin) * runs_[i].row_stride;
      function(Range{own.begin - part.begin, count * own.size},
               Group{as_stored(first, own.size, runs_[i]),
                     {first, start(i + 1), start(i + 2), start(i + 3)},
                     by_columns_ ? count : 1,
                     by_columns_ ? 1 : count},
               later);
    }
  }

  /// Counts the runs in the group that starts at run `first`, whose rows in the part are `own`.
  /// Later runs of the same set of four join it if they have its layout and fit the byte limit.
  Index group_size(Index first, Range own, Range part) const {
    const Index run_bytes = own.size * scratch_.columns * bytes_of<T>;
    const Index end = std::min(round_down(first, runs_ahead) + runs_ahead, own_);
    constexpr Index most_bytes = arch::kernel_profile(Target::Vector::lanes).most_page_group_bytes;
    Index count = 1;
    for (; first + count < end && (count + 1) * run_bytes <= most_bytes; ++count) {
      const Range numbers = runs_[first + count].numbers;
      if (numbers.size != own.size || numbers.end() > part.end() ||
          runs_[first + count].row_stride != runs_[first].row_stride)
        break;
    }
    return count;
  }

  const PageScratch& scratch_;
  StreamedRun* runs_;
  bool by_columns_;
  Index column_stride_;
  Index count_ = 0;
  Index own_ = 0;  // The runs after these are only prefetched.
};

}  // namespace tilewright::block::detail
