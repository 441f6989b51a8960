#pragma once

#include "tilewright/attention/call.hpp"
#include "tilewright/device/launch.hpp"

namespace tilewright::attention::detail {

/// The body of attention's tile program, for one item. The item's batch is a sequence, its rows are
/// a block of that sequence's queries, its columns are key heads, and its depth is keys. Storage is
/// the type of the keys and values, or void for any.
///
/// Each tile of keys meets the block's rows a strip at a time: a product gives their scores, the
/// online softmax turns those into weights, and a second product adds the weighted values. A strip
/// skips the keys at either end that none of its rows sees, and a tile that no strip needs is not
/// read. If only some keys are kept, the item lists their pages, and its tiles are of those.
///
/// The Scorer may have `adjust(worker, ...)`, which changes the scores by the worker's operations.
template <class Storage, class Worker, class Scorer = detail::Scorer>
class Block {
  using PageBuffer = typename Worker::PageBuffer;

 public:
  /// Everything is borrowed.
  Block(const Call& call, const Blocking& size, const Scorer& scorer, Worker& worker,
        const Item& item)
      : call_(call),
        size_(size),
        scorer_(scorer),
        worker_(worker),
        item_(item),
        sequence_(call.sequences.data()[item.batch]),
        group_(call.group()),
        numbers_(intersection(item.rows, {0, sequence_.queries.size * group_})),
        heads_per_view_(sequence_.queries.size == 1 && numbers_.size == group_ ? item.columns.size
                                                                               : 1),
        rows_(worker.template list<QueryRow>(item.columns.size * numbers_.size)),
        pages_(worker.template list<Index>(
            call.selection ? call.selection->most_pages(sequence_.keys.size) : 0)),
        marks_(worker.template list<std::uint64_t>(
            call.selection ? call.selection->marks(sequence_.keys.size) : 0)),
        queries_(worker.tile(std::ssize(rows_), call.queries.columns())),
        scores_(worker.tile(size.strip_rows, size.keys)),
        keys_(worker.page_buffer(transposed(pages_of(call.keys)), buffer_options())),
        values_(worker.page_buffer(pages_of(call.values), buffer_options())) {}

  void run() {
    const OnlineSoftmax softmax(worker_.state(std::ssize(rows_), call_.out.columns() + 2));
    const OnlineSoftmax segment(
        worker_.tile(size_.batch_invariant ? std::ssize(rows_) : 0, softmax.state().width()));
    if (!worker_.is_sizing()) {
      load_queries();
      softmax.clear(worker_);
      attend_to_tiles(softmax, segment);
    }
    const auto merge = [&](const Tile& into, const Tile& from) {
      OnlineSoftmax(into).merge(worker_, OnlineSoftmax(from));
    };
    if (!worker_.combine(softmax.state(), merge)) return;
    if (!worker_.is_sizing()) return finish(softmax);
    // No item of this height makes more tiles than these in `finish`.
    worker_.tile(2 * std::ssize(rows_), 1);
    worker_.tile(std::min(finished_rows(), std::ssize(rows_)), call_.out.columns());
  }

 private:
  PageBufferOptions buffer_options() const {
    // Keys that are stored by columns are read in place to the end of their page, which a
    // selection's last page may not have.
    const bool must_pack = call_.selection && call_.keys.values.layout().stride(1) == 1;
    return {.rows = size_.keys,
            .a_rows = size_.strip_rows,
            .passing_rows = must_pack ? std::numeric_limits<Index>::max() : numbers_.size,
            .a_type = call_.queries.dtype()};
  }

  /// The sequence's keys or values, for the item's first key head.
  PagedView<Storage> pages_of(const ScaledArray& array) const {
    BatchIndex matrix = sequence_.batch;
    matrix[0] = call_.stored_head(item_.columns.begin);
    if (call_.selection) {
      const auto pool = [&, page = call_.selection->page_keys()](const AnyArray& own) {
        const ArrayLayout& given = own.layout();
        return own.from(
            matrix, 0,
            ArrayLayout(std::array{ceil_div(sequence_.keys.size, page), page, given.extent(0)},
                        std::array{page * given.stride(1), given.stride(1), given.stride(0)}));
      };
      const auto scales = array.scales ? std::optional(pool(*array.scales)) : std::nullopt;
      return PagedView<Storage>({pool(array.values), scales}, {},
                                {pages_.data(), std::ssize(pages_)});
    }
    const Matrix<const Index>& table = sequence_.blocks;
    if (!sequence_.is_paged) return PagedView<Storage>(array, matrix).rows(sequence_.keys);
    return PagedView<Storage>(array, matrix, {table.data(), table.columns(), table.column_stride()})
        .rows(sequence_.keys);
  }

  /// The rows of the worker's tiles that belong to some of the item's key heads.
  Range rows_of(Range heads) const {
    return {heads.begin * numbers_.size, heads.size * numbers_.size};
  }

  /// Views the same rows in an array that has a matrix for each query head. They go through the
  /// query heads of one token, and then on to the next token.
  template <class T>
  View<T> view_of(const Array<T>& array, Range heads) const {
    const ArrayLayout& given = array.layout();
    BatchIndex matrix = sequence_.batch;
    matrix[0] = (item_.columns.begin + heads.begin) * group_;
    ArrayLayout layout;
    layout.set(0, given.extent(0), given.stride(0));
    if (heads.size * group_ > 1) layout.set(1, heads.size * group_, given.stride(2));
    layout.set(layout.rank(), sequence_.queries.size, given.stride(1));
    return View<T>(array.from(matrix, sequence_.queries.begin, layout))
        .rows({numbers_.begin, heads.size * numbers_.size});
  }

  void load_queries() {
    // Scaled queries would lose precision when rounded to bf16, so their scores are scaled.
    const f32 factor = keys_.rounds() ? 1 : call_.scale;
    for (const Range heads : worker_.steps({0, item_.columns.size}, heads_per_view_))
      worker_.load_into(queries_.rows(rows_of(heads)), view_of(call_.queries, heads), factor);

    QueryRow* row = rows_.data();
    for (Index head = 0; head < item_.columns.size; ++head) {
      Index token = numbers_.begin / group_;
      for (Index i = 0, member = numbers_.begin % group_; i < numbers_.size; ++i) {
        *row++ = call_.query(item_.batch, (item_.columns.begin + head) * group_ + member, token,
                             scorer_);
        if (++member < group_) continue;
        member = 0;
        ++token;
      }
    }
  }

  /// Returns the item's keys. A block's first and last pieces extend to the ends of the sequence,
  /// so that a plan is correct for any window.
  Range own_keys() const {
    const Index begin = item_.is_first ? 0 : item_.depth.begin;
    return {begin, (item_.is_last ? sequence_.keys.size : item_.depth.end()) - begin};
  }

  /// Lists any pages that the item keeps, and returns the places of the keys that its rows need.
  Range select_keys() {
    const Range seen = keys_of(rows_);
    if (!call_.selection) return intersection(own_keys(), seen);
    const Index page = call_.selection->page_keys();
    const auto pages_from = [&](Index begin, Index end) {
      return Range{begin, ceil_div(end, page) - begin};
    };
    // In batch-invariant mode, a key's place must not depend on the other rows' windows.
    const Index first = size_.batch_invariant ? 0 : seen.begin / page;
    // A page belongs to the piece that has its first key.
    const Range wanted =
        intersection(pages_from(ceil_div(own_keys().begin, page), own_keys().end()),
                     pages_from(first, seen.end()));
    BatchIndex matrix = sequence_.batch;
    matrix[0] = item_.columns.begin;
    const Index count =
        call_.selection->list_pages(matrix, numbers_.begin / group_, wanted, marks_, pages_.data());
    kept_ = {pages_.first(static_cast<std::size_t>(count)), page};
    return kept_.places_of(seen);
  }

  /// Extends `keys` back to the start of a panel.
  static Range from_panel_start(Range keys) {
    const Index lead = keys.size > 0 ? keys.begin % tile::panel_width : 0;
    return {keys.begin - lead, keys.size + lead};
  }

  void attend_to_tiles(const OnlineSoftmax& softmax, const OnlineSoftmax& segment) {
    const Range needed = from_panel_start(select_keys());
    const auto tile_at = [&, heads = item_.columns.size](Index turn) {
      const Index number = needed.begin / size_.keys + turn / heads;
      const Range keys = intersection(needed, {number * size_.keys, size_.keys});
      return PageSlice{keys.size > 0 ? keys : Range{}, turn % heads};
    };
    const Index segment_keys = size_.segment_tiles() * size_.keys;
    // Merging the first segment into empty rows would change no bit, so it is summed in place.
    const OnlineSoftmax* current = &softmax;
    PageSlice next = tile_at(0);
    for (Index turn = 1; next.rows.size > 0; ++turn) {
      const PageSlice tile = std::exchange(next, tile_at(turn));
      attend_to_tile(tile, next, *current);
      const bool has_more = next.rows.size > 0;
      if (segment_keys == 0 ||
          (has_more && next.rows.begin / segment_keys == tile.rows.begin / segment_keys))
        continue;
      if (std::exchange(current, &segment) == &segment) softmax.merge(worker_, segment);
      if (has_more) segment.clear(worker_);
    }
  }

  void attend_to_tile(const PageSlice& tile, const PageSlice& next, const OnlineSoftmax& softmax) {
    bool is_fetched = false;
    for (const Range strip : worker_.steps(rows_of({tile.matrix, 1}), size_.strip_rows)) {
      const QueryRows rows(rows_.data() + strip.begin, rows_.data() + strip.end());
      const Range seen =
          from_panel_start(kept_.places_of(scorer_.visible(rows, kept_.keys_at(tile.rows))));
      if (seen.size == 0) continue;
      if (!std::exchange(is_fetched, true)) {
        worker_.fetch(keys_, tile, next);
        worker_.fetch(values_, tile, next);
      }
      const Range part{seen.begin - tile.rows.begin, seen.size};
      const Tile room = scores_.rows({0, strip.size});
      worker_.matmul_into(room, queries_.rows(strip), keys_.part(part));

      const Tile scores = room.columns({0, seen.size});
      if (keys_.rounds()) worker_.assign(scores, scores * call_.scale);
      const bool hides = scorer_.hides_any(rows, kept_.keys_at(seen));
      if (hides) adjust(rows, seen, scores);
      const OnlineSoftmax own = softmax.rows(strip);
      own.update(worker_, scores);
      worker_.matmul_add(own.sums(), scores, values_.part(part).hidden_by_zeros(hides));
    }
  }

  void adjust(QueryRows rows, Range seen, const Tile& scores) {
    const auto for_each_page = [&](const auto& function) {
      kept_.for_each_page(seen, [&](Range places) {
        function(kept_.keys_at(places), Range{places.begin - seen.begin, places.size});
      });
    };
    if constexpr (requires { scorer_.adjust(worker_, rows, seen, scores); }) {
      for_each_page([&](Range keys, Range part) {
        scorer_.adjust(worker_, rows, keys, scores.columns(part));
      });
    } else {
      const auto routine = [&](auto /*target*/, const RowMajor<f32>& own) {
        for_each_page(
            [&](Range keys, Range part) { scorer_.adjust(rows, keys, own.slice_columns(part)); });
      };
      worker_.call(routine, scores);
    }
  }

  void finish(const OnlineSoftmax& softmax) {
    for (const Range heads : worker_.steps({0, item_.columns.size}, heads_per_view_)) {
      const OnlineSoftmax own = softmax.rows(rows_of(heads));
      // A sink is one more score, whose value is zero.
      if (call_.sinks) own.update(worker_, worker_.load(view_of(*call_.sinks, heads)));
      if (call_.lse) worker_.store(view_of(*call_.lse, heads), own.log_sum_exp());
      const View<void> out = view_of(call_.out, heads);
      for (const Range rows : worker_.steps({0, out.height()}, finished_rows()))
        worker_.store(out.rows(rows), own.rows(rows).means(worker_));
    }
  }

  /// So many rows' means stay in L1 on their way out.
  Index finished_rows() const { return std::max<Index>(size_.strip_rows, 32); }

  const Call& call_;
  const Blocking& size_;
  const Scorer& scorer_;
  Worker& worker_;
  const Item& item_;
  const Sequence& sequence_;
  Index group_;
  Range numbers_;  ///< The block's rows among those of its sequence.

  /// The heads of a single token are rows of one matrix, and so are loaded and stored together.
  Index heads_per_view_;

  std::span<QueryRow> rows_;  ///< The queries of each of the item's key heads in turn.
  std::span<Index> pages_;    ///< Room for the pages that a selection keeps.
  std::span<std::uint64_t> marks_;
  KeptKeys kept_;
  Tile queries_;
  Tile scores_;
  PageBuffer keys_;
  PageBuffer values_;
};

}  // namespace tilewright::attention::detail
