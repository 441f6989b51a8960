#pragma once

#include "tilewright/block/attention/scratch.hpp"
#include "tilewright/core/function_ref.hpp"
#include "tilewright/tile/multiply_along_k.hpp"
#include "tilewright/tile/multiply_bf16.hpp"
#include "tilewright/tile/pack.hpp"

// How keys and values reach the GEMM's multiplies.

namespace tilewright::block::detail {

/// The remapper of one head of one sequence: where the first of some keys is, with as many of the
/// rest as follow it there. It leaves the columns open.
using KeyRuns = FunctionRef<Place(Range keys)>;

/// The keys or the values of one head of one sequence.
struct KeySource {
  const AnyArray& array;
  KeyRuns runs;

  template <class T>
  Matrix<const T> first_run(Range keys) const {
    Place place = runs(keys);
    place.columns = {0, array.columns()};
    return array.at<T>(place);
  }

  /// Calls `function(run, offset)` for each run of `keys`.
  template <class T, class Function>
  void for_each_run(Range keys, const Function& function) const {
    for (Index offset = 0; offset < keys.size;) {
      const Matrix<const T> run = first_run<T>(keys.part(offset, keys.size));
      function(run, std::exchange(offset, offset + run.rows()));
    }
  }

  template <class T>
  void prefetch(Range keys, tile::Lookahead& ahead) const {
    for_each_run<T>(keys, [&](const auto& run, Index) { ahead.add(tile::Lines::of(run)); });
  }
};

/// A strip's turn at a tile.
struct Pass {
  Range keys;    ///< They begin at a panel of the tile.
  Range coming;  ///< Its share of the next tile's, to prefetch.
  bool in_order;
};

/// The part of the attention loop that knows the storage type and the atom.
class KeyValueReader {
 public:
  /// Whether it rounds queries, so that they must be scaled afterwards.
  virtual bool narrows() const { return false; }

  /// Called before a tile's first pass, with all the keys that its passes may have.
  virtual void load(Range /*keys*/) {}

  /// scores = queries × keysᵀ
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

  void load(Range keys) override {
    first_ = keys.begin;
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
    multiply(queries, key_panels_.slice_columns(staged(pass)), scores, tile::Update::overwrite,
             keys_, pass);
  }

  void mix(const RowMajor<const f32>& weights, const Pass& pass, const RowMajor<f32>& sums,
           tile::Update update) override {
    multiply(weights, value_panels_.slice_rows(staged(pass)), sums, update, values_, pass);
  }

 private:
  static Panels panels(std::byte* memory, Index rows, Index columns) {
    return tile::packed_panels<Atom::depth>(reinterpret_cast<Operand*>(memory), rows, columns);
  }

  Range staged(const Pass& pass) const { return {pass.keys.begin - first_, pass.keys.size}; }

  /// As `for_each_run`, but each begins at a panel. Shorter ones are gathered first.
  template <class Function>
  void for_each_panel_run(const KeySource& source, Range keys, const Function& function) const {
    for (Index offset = 0; offset < keys.size;) {
      const Range rest = keys.part(offset, keys.size);
      const Matrix<const T> run = source.first_run<T>(rest);
      Index count = run.rows() == rest.size ? rest.size : round_down(run.rows(), tile::panel_width);
      if (count > 0) {
        function(run.slice_rows({0, count}), offset);
      } else {
        count = std::min(rest.size, tile::panel_width);
        const auto gathered = scratch_.gathered.slice({0, count}, {0, run.columns()});
        source.for_each_run<T>(rest.part(0, count), [&](const auto& part, Index row) {
          tile::copy<Plain>(part, gathered.slice_rows({row, part.rows()}));
        });
        function(Matrix<const f32>(gathered), offset);
      }
      offset += count;
    }
  }

  void multiply(const RowMajor<const f32>& a, const Staged& b, const RowMajor<f32>& sums,
                tile::Update update, const KeySource& source, const Pass& pass) const {
    tile::Lookahead ahead;
    source.prefetch<T>(pass.coming, ahead);
    if constexpr (Atom::depth == 1) {
      tile::multiply<Atom>(a, b, sums, update, ahead);
    } else {
      const auto narrow = row_major(reinterpret_cast<Operand*>(scratch_.narrowed.data()), a.rows(),
                                    a.columns(), scratch_.narrowed.row_stride());
      tile::pack<Plain>(Matrix<const f32>(a), tile::as_panels(narrow));
      tile::detail::multiply_bf16<Atom>(narrow, b, sums, update, pass.in_order, ahead);
    }
  }

  const KeySource& keys_;
  const KeySource& values_;
  const AttentionScratch& scratch_;
  Panels key_panels_;
  Panels value_panels_;
  Index first_ = 0;
};

/// For one strip of few rows: each run is multiplied where it lies, and meanwhile the one that is
/// half a tile later is prefetched.
template <class Target, Stored T>
class StreamingReader final : public KeyValueReader {
  using Atom = arch::FloatAtom<Target>;

 public:
  StreamingReader(const KeySource& keys, const KeySource& values) : keys_(keys), values_(values) {}

  static bool can_read(const AnyArray& keys, const AnyArray& values) {
    const bool by_rows = Element<T> && keys.layout().stride(0) == 1;
    return (by_rows || is_transposed(keys)) && values.layout().stride(0) == 1;
  }

  void score(const RowMajor<const f32>& queries, const Pass& pass,
             const RowMajor<f32>& scores) override {
    keys_.for_each_run<T>(pass.keys, [&](const Matrix<const T>& run, Index offset) {
      tile::Lookahead ahead;
      values_.prefetch<T>(pass.keys.part(offset, run.rows()), ahead);
      const auto with = [&](const auto& b) {
        tile::multiply<Atom>(queries, b, scores.slice_columns({offset, run.rows()}),
                             tile::Update::overwrite, ahead);
      };
      if (is_transposed(keys_.array))
        return with(tile::as_panels(as_row_major(Matrix<const T>(run.transposed()))));
      if constexpr (Element<T>) with(as_row_major(run).transposed());
    });
  }

  void mix(const RowMajor<const f32>& weights, const Pass& pass, const RowMajor<f32>& sums,
           tile::Update update) override {
    values_.for_each_run<T>(pass.keys, [&](const Matrix<const T>& run, Index offset) {
      tile::Lookahead ahead;
      keys_.prefetch<T>(pass.coming.part(offset, run.rows()), ahead);
      tile::multiply<Atom>(weights.slice_columns({offset, run.rows()}),
                           tile::as_panels(as_row_major(run)), sums,
                           offset == 0 ? update : tile::Update::accumulate, ahead);
    });
  }

 private:
  /// So that a vector holds one element of several keys.
  static bool is_transposed(const AnyArray& keys) { return keys.layout().stride(1) == 1; }

  const KeySource& keys_;
  const KeySource& values_;
};

}  // namespace tilewright::block::detail
