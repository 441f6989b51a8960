#pragma once

#include "tilewright/attention/scratch.hpp"
#include "tilewright/core/function_ref.hpp"
#include "tilewright/tile/multiply_along_k.hpp"
#include "tilewright/tile/multiply_bf16.hpp"
#include "tilewright/tile/multiply_streamed.hpp"
#include "tilewright/tile/pack.hpp"

// How keys and values reach the GEMM's multiplies.

namespace tilewright::block::detail {

/// Some keys of one key head.
struct HeadKeys : Range {
  Index head = 0;

  HeadKeys part(Index offset, Index count) const { return {Range::part(offset, count), head}; }
};

/// The remapper of one sequence: where the first of some keys is, with as many of the rest as
/// follow it there. It leaves the columns open.
using KeyRuns = FunctionRef<Place(HeadKeys keys)>;

/// Calls `function(place, offset)` for each run of `keys`.
template <class Function>
void for_each_key_run(KeyRuns runs, HeadKeys keys, const Function& function) {
  for (Index offset = 0; offset < keys.size;) {
    const Place place = runs(keys.part(offset, keys.size));
    function(place, std::exchange(offset, offset + place.rows.size));
  }
}

/// The keys or the values of one sequence.
struct KeySource {
  const AnyArray& array;
  KeyRuns runs;

  /// The whole rows of a run.
  template <class T>
  Matrix<const T> at(Place run) const {
    run.columns = {0, array.columns()};
    return array.at<T>(run);
  }
};

/// sums += more.
template <class Target>
void add_to(const RowMajor<f32>& sums, const RowMajor<const f32>& more) {
  tile::generate<Target>(sums, [sums, more](const auto& lanes) TILEWRIGHT_INLINE {
    return lanes.read(more) + lanes.read(sums);
  });
}

/// A strip's turn at a tile.
struct Pass {
  Range keys;  ///< They begin at a panel of the tile.

  /// Whether its sums must be one chain each, so that every reader gives the same bits.
  bool in_order;
};

/// The part of the attention loop that knows the storage type and the atom.
class KeyValueReader {
 public:
  /// Whether it rounds queries, so that they must be scaled afterwards.
  virtual bool narrows() const { return false; }

  /// Called before a tile's first pass, with all the keys that its passes may have, and those
  /// that come next.
  virtual void load(HeadKeys keys, HeadKeys next) = 0;

  /// scores = queries × keysᵀ. It may write past them, up to a tile's width.
  virtual void score(const RowMajor<const f32>& queries, const Pass& pass,
                     const RowMajor<f32>& scores) = 0;

  /// sums = weights × values, or sums += that.
  virtual void mix(const RowMajor<const f32>& weights, const Pass& pass, const RowMajor<f32>& sums,
                   tile::Update update) = 0;

 protected:
  ~KeyValueReader() = default;
};

/// For many rows: a tile is packed into panels, which they all pass.
template <arch::Atom Atom, Stored T>
class StagingReader final : public KeyValueReader {
  using Operand = typename Atom::Operand;
  using Plain = arch::Plain<typename Atom::Target>;
  using Panels = tile::Panels<Operand, Atom::depth>;
  using Staged = tile::Panels<const Operand, Atom::depth>;

 public:
  StagingReader(const KeySource& keys, const KeySource& values, const AttentionBlocking& size,
                const AttentionScratch& scratch)
      : keys_(keys),
        values_(values),
        scratch_(scratch),
        key_panels_(panels(scratch.key_panels, size.key_size, size.keys)),
        value_panels_(panels(scratch.value_panels, size.keys, size.value_size)) {}

  bool narrows() const override { return Atom::depth > 1; }

  void load(HeadKeys keys, HeadKeys /*next*/) override {
    loaded_ = keys;
    for_each_panel_run(keys_, keys, [&]<class U>(const Matrix<const U>& run, Index offset) {
      tile::pack<Plain>(Matrix<const U>(run.transposed()),
                        key_panels_.slice_columns({offset, run.rows()}));
    });
    for_each_panel_run(values_, keys, [&](const auto& run, Index offset) {
      tile::pack<Plain>(run, value_panels_.slice_rows({offset, run.rows()}));
    });
  }

  void score(const RowMajor<const f32>& queries, const Pass& pass,
             const RowMajor<f32>& scores) override {
    // More keys cost less than the narrow register tiles that a ragged edge takes.
    Range keys = staged(pass);
    keys.size =
        std::min(round_up(keys.size, std::max(tile::tile_width<Atom> / 2, tile::panel_width)),
                 round_up(loaded_.size, tile::panel_width) - keys.begin);
    multiply(queries, key_panels_.slice_columns(keys), scores.slice_columns({0, keys.size}),
             tile::Update::overwrite, pass);
  }

  void mix(const RowMajor<const f32>& weights, const Pass& pass, const RowMajor<f32>& sums,
           tile::Update update) override {
    multiply(weights, value_panels_.slice_rows(staged(pass)), sums, update, pass);
  }

 private:
  static Panels panels(std::byte* memory, Index rows, Index columns) {
    return tile::packed_panels<Atom::depth>(reinterpret_cast<Operand*>(memory), rows, columns);
  }

  Range staged(const Pass& pass) const { return {pass.keys.begin - loaded_.begin, pass.keys.size}; }

  /// Calls `function(run, offset)` for runs that each begin at a panel. Shorter ones are gathered
  /// first.
  template <class Function>
  void for_each_panel_run(const KeySource& source, HeadKeys keys, const Function& function) const {
    for (Index offset = 0; offset < keys.size;) {
      const HeadKeys rest = keys.part(offset, keys.size);
      const Matrix<const T> run = source.at<T>(source.runs(rest));
      Index count = run.rows() == rest.size ? rest.size : round_down(run.rows(), tile::panel_width);
      if (count > 0) {
        function(run.slice_rows({0, count}), offset);
      } else {
        count = std::min(rest.size, tile::panel_width);
        const auto gathered = scratch_.gathered.slice({0, count}, {0, run.columns()});
        for_each_key_run(source.runs, rest.part(0, count), [&](const Place& part, Index row) {
          tile::copy<Plain>(source.at<T>(part), gathered.slice_rows({row, part.rows.size}));
        });
        function(Matrix<const f32>(gathered), offset);
      }
      offset += count;
    }
  }

  void multiply(const RowMajor<const f32>& a, const Staged& b, const RowMajor<f32>& sums,
                tile::Update update, const Pass& pass) const {
    tile::Lookahead ahead;
    if constexpr (Atom::depth == 1) {
      tile::multiply<Atom>(a, b, sums, update, ahead);
    } else {
      const auto narrow = row_major(reinterpret_cast<Operand*>(scratch_.narrowed.data()), a.rows(),
                                    a.columns(), scratch_.narrowed.row_stride());
      tile::pack<typename Atom::Target>(Matrix<const f32>(a), tile::as_panels(narrow));
      // A matrix unit's bits depend on where a pass begins, which depends on the other rows.
      using tile::detail::Bf16Unit;
      tile::detail::multiply_bf16<Atom>(
          narrow, b, sums, update, pass.in_order ? Bf16Unit::vectors : Bf16Unit::fastest, ahead);
    }
  }

  const KeySource& keys_;
  const KeySource& values_;
  const AttentionScratch& scratch_;
  Panels key_panels_;
  Panels value_panels_;
  Range loaded_;
};

/// For few rows: runs are multiplied where they lie, while later ones are prefetched.
template <class Target, Stored T>
class StreamingReader final : public KeyValueReader {
 public:
  StreamingReader(const KeySource& keys, const KeySource& values, const AttentionScratch& scratch)
      : keys_(keys.array),
        values_(values.array),
        locate_(keys.runs),
        runs_(scratch.runs),
        mixed_(scratch.mixed) {}

  /// Keys that are not transposed are scored by dot products, which do not sum `in_order`.
  static bool can_read(const AnyArray& keys, const AnyArray& values, bool in_order) {
    const bool by_rows = Element<T> && keys.layout().stride(0) == 1 && !in_order;
    return (by_rows || is_transposed(keys)) && values.layout().stride(0) == 1;
  }

  [[gnu::flatten]] void load(HeadKeys keys, HeadKeys next) override {
    count_ = 0;
    add_runs(keys, keys.size);
    own_ = count_;
    add_runs(next, 2 * runs_ahead);
  }

  void score(const RowMajor<const f32>& queries, const Pass& pass,
             const RowMajor<f32>& scores) override {
    for_each_group(pass, keys_, &StreamedRun::keys,
                   [&](Range columns, const Group& runs, const tile::Lines& later) {
                     const RowMajor<f32> own = scores.slice_columns(columns);
                     if (is_transposed(keys_)) {
                       tile::detail::multiply_streamed<Target>(queries, runs, own,
                                                               tile::Update::overwrite, later);
                     } else if constexpr (Element<T>) {
                       tile::Lookahead ahead;
                       ahead.add(later);
                       tile::multiply<arch::FloatAtom<Target>>(queries, runs.first.transposed(),
                                                               own, tile::Update::overwrite, ahead);
                     }
                   });
  }

  void mix(const RowMajor<const f32>& weights, const Pass& pass, const RowMajor<f32>& sums,
           tile::Update update) override {
    // In order, the groups make one chain from zero, and only its end is added to the sums.
    const bool apart = pass.in_order && update == tile::Update::accumulate;
    const RowMajor<f32> own = apart ? mixed_.slice_rows({0, sums.rows()}) : sums;
    if (apart) update = tile::Update::overwrite;
    for_each_group(pass, values_, &StreamedRun::values,
                   [&](Range columns, const Group& runs, const tile::Lines& later) {
                     tile::detail::multiply_streamed<Target>(
                         weights.slice_columns(columns), runs, own,
                         std::exchange(update, tile::detail::update_for(pass.in_order)), later);
                   });
    if (apart) add_to<Target>(sums, own);
  }

 private:
  using Group = tile::detail::PagedMatrix<T>;

  static constexpr Index longest_run = 2 * tile::panel_width;

  void add_runs(HeadKeys keys, Index most) {
    for (Index added = 0; added < most && keys.size > 0; ++added) {
      const Place place = locate_(keys.part(0, longest_run - keys.begin % longest_run));
      runs_[count_++] = {{keys.begin, place.rows.size},
                         keys_.rows() - place.rows.begin,
                         keys_.at<T>(place).data(),
                         values_.at<T>(place).data()};
      keys = keys.part(place.rows.size, keys.size);
    }
  }

  /// Calls `function(columns, group, later)` for groups of runs, with their place among the pass's
  /// keys. Four runs prefetch the next four side by side, as memory delivers less to a single
  /// stream. Keys that are not transposed come one run at a time.
  template <class Function>
  [[gnu::flatten]] void for_each_group(const Pass& pass, const AnyArray& array,
                                       const void* StreamedRun::*side,
                                       const Function& function) const {
    const ArrayLayout& layout = array.layout();
    const bool transposed = side == &StreamedRun::keys && is_transposed(array);
    const bool joins = transposed || side == &StreamedRun::values;
    const auto as_stored = [&](const T* first, Index count) {
      return transposed ? row_major(first, array.columns(), count, layout.stride(0))
                        : row_major(first, count, array.columns(), layout.stride(1));
    };
    const auto start = [&](Index number) {
      return static_cast<const T*>(runs_[std::min(number, count_ - 1)].*side);
    };
    for (Index i = 0, count = 0; i < own_; i += count) {
      Range own = intersection(runs_[i].numbers, pass.keys);
      count = joins ? group_size(i, own, pass, own.size * array.columns() * bytes_of<T>) : 1;
      if (own.size == 0) continue;
      if (transposed && own.end() == pass.keys.end()) own = to_whole_panel(runs_[i], own, pass);
      const Index next = round_down(i, runs_ahead) + runs_ahead;
      const tile::Lines later =
          next >= count_ ? tile::Lines{}
                         : tile::Lines::of_four(as_stored(start(next), runs_[next].numbers.size),
                                                {start(next + 1), start(next + 2), start(next + 3)},
                                                {i % runs_ahead, count});
      const T* const first = start(i) + (own.begin - runs_[i].numbers.begin) * layout.stride(1);
      function(Range{own.begin - pass.keys.begin, count * own.size},
               Group{as_stored(first, own.size),
                     {first, start(i + 1), start(i + 2), start(i + 3)},
                     transposed ? count : 1,
                     transposed ? 1 : count},
               later);
    }
  }

  /// How many runs make a group: number `first`, of which the pass has `own`, and those of its four
  /// that follow and are as long.
  Index group_size(Index first, Range own, const Pass& pass, Index run_bytes) const {
    const Index end = std::min(round_down(first, runs_ahead) + runs_ahead, own_);
    Index count = 1;
    for (; first + count < end && (count + 1) * run_bytes <= arch::most_page_group_bytes; ++count) {
      const Range numbers = runs_[first + count].numbers;
      if (numbers.size != own.size || numbers.end() > pass.keys.end()) break;
    }
    return count;
  }

  /// The pass's `last` keys, with those that fill their panel, as far as there is room. Scoring
  /// them costs less than a ragged edge does.
  static Range to_whole_panel(const StreamedRun& run, Range last, const Pass& pass) {
    const Index end = std::min(pass.keys.begin + round_up(pass.keys.size, tile::panel_width),
                               run.numbers.begin + run.room);
    return {last.begin, end - last.begin};
  }

  /// So that a vector holds one element of several keys.
  static bool is_transposed(const AnyArray& keys) { return keys.layout().stride(1) == 1; }

  const AnyArray& keys_;
  const AnyArray& values_;
  KeyRuns locate_;
  StreamedRun* runs_;
  RowMajor<f32> mixed_;
  Index count_ = 0;
  Index own_ = 0;  // The rest are only prefetched.
};

}  // namespace tilewright::block::detail
