#pragma once

#include "tilewright/attention/readers.hpp"
#include "tilewright/core/interrupt.hpp"
#include "tilewright/core/scaled_array.hpp"
#include "tilewright/runtime/timeline.hpp"

namespace tilewright::block::detail {

/// With a matrix for each head, and a row for each token.
struct AttentionInputs {
  AnyArray queries;
  ScaledArray keys;
  ScaledArray values;
  f32 scale;
};

/// Calls `function(number, row)` with each query's row of `array`. They lie far apart, so each is
/// prefetched a few turns earlier.
template <class T, class Function>
void for_each_row_of(const Array<T>& array, QueryRows rows, Index first_row,
                     const Function& function) {
  constexpr Index ahead = 4;
  const auto row = [&](Index number) {
    const attention::Query& query = rows.data()[number].query;
    return tile::AnyRow<T>(array, query.batch, first_row + query.index);
  };
  for (Index number = 0; number < std::ssize(rows); ++number) {
    if (number + ahead < std::ssize(rows)) row(number + ahead).prefetch();
    function(number, row(number));
  }
}

/// The loop of one block of queries over tiles of keys.
///
/// Strips of the block pass each tile: a multiply gives their scores, the online softmax turns
/// those into weights in L1, and a second multiply adds the weighted values. A strip leaves out
/// the keys at either end that none of its rows sees, and a tile that no strip needs is not read.
template <class Target>
class AttentionLoop {
  using V = typename Target::Vector;
  using RunningRows = tile::detail::RunningRows;
  using Phase = tilewright::detail::Phase;

 public:
  /// Everything is borrowed.
  AttentionLoop(const AttentionInputs& inputs, const AttentionBlocking& blocking,
                const AttentionScratch& scratch, const Scorer& scorer, KeyValueReader& reader,
                KeyRuns runs, tilewright::detail::Tracer tracer)
      : inputs_(inputs),
        blocking_(blocking),
        scratch_(scratch),
        scorer_(scorer),
        reader_(reader),
        runs_(runs),
        tracer_(tracer) {}

  /// Sets `running` to what `rows` make of `keys`, which begin at a tile. Each of the key `heads`
  /// has an equal part of them. The first row of their sequence is number `first_row` of its
  /// matrices.
  void run(QueryRows rows, Index first_row, Range heads, Range keys, const RunningRows& running) {
    tracer_.enter(Phase::pack);
    for_each_row_of(
        inputs_.queries, rows, first_row, [&](Index number, const tile::InputRow& query) {
          query.read<Target>({0, blocking_.key_size}, scratch_.queries.address(number, 0),
                             reader_.narrows() ? 1 : inputs_.scale);
        });
    running.clear();

    const Range needed = from_a_panel(intersection(keys, keys_of(rows)));
    const auto tile_at = [&](Index turn) {
      const Index tile = needed.begin / blocking_.keys + turn / heads.size;
      return HeadKeys{intersection(needed, {tile * blocking_.keys, blocking_.keys}),
                      heads.begin + turn % heads.size};
    };
    const Index head_rows = std::ssize(rows) / heads.size;
    const Index segment_keys = blocking_.segment_tiles() * blocking_.keys;
    RunningRows sums = running;
    HeadKeys next = tile_at(0);
    for (Index turn = 1; next.size > 0; ++turn) {
      const HeadKeys tile = std::exchange(next, tile_at(turn));
      sweep(rows, {(tile.head - heads.begin) * head_rows, head_rows}, tile, next, sums);
      if (segment_keys == 0) continue;
      if (next.size > 0 && next.begin / segment_keys == tile.begin / segment_keys) continue;
      // Merging the first segment into empty rows would change no bit, so it is summed in place.
      if (sums.maxima != running.maxima) running.absorb<Target>(sums);
      sums = scratch_.segment.slice({0, std::ssize(rows)});
      if (next.size > 0) sums.clear();
    }
  }

 private:
  static Range from_a_panel(Range keys) {
    const Index lead = keys.size > 0 ? keys.begin % tile::panel_width : 0;
    return {keys.begin - lead, keys.size + lead};
  }

  void sweep(QueryRows rows, Range all, HeadKeys keys, HeadKeys next, const RunningRows& running) {
    const Index strips = ceil_div(all.size, blocking_.strip_rows);

    bool loaded = false;
    for (Index number = 0; number < strips; ++number) {
      const Range strip = all.part(number * blocking_.strip_rows, blocking_.strip_rows);
      const QueryRows own(rows.data() + strip.begin, rows.data() + strip.end());
      tilewright::detail::poll_interrupt(strip.size * keys.size * blocking_.key_size);
      const Pass pass{from_a_panel(scorer_.visible(own, keys)), blocking_.batch_invariant};
      if (pass.keys.size == 0) continue;
      if (!std::exchange(loaded, true)) load(keys, next);
      attend(own, scratch_.queries.slice_rows(strip), pass, running.slice(strip));
    }
  }

  void load(HeadKeys keys, HeadKeys next) {
    tracer_.enter(Phase::pack);
    loaded_ = keys;
    reader_.load(keys, next);
    if (!inputs_.keys.scales && !inputs_.values.scales) return;
    // A small page's scales are one line, for which the copy would wait. Long runs need no help.
    for_each_scale_run(next, [](const auto& run, const RowMajor<f32>& /*copy*/) {
      __builtin_prefetch(run.data(), 0, static_cast<int>(tile::detail::CacheLevel::l2));
    });
    for_each_scale_run(
        keys, [](const auto& run, const RowMajor<f32>& copy) { tile::copy<Target>(run, copy); });
  }

  /// Calls `function(run, copy)` with each run of a tile's scales as a row, and its place in
  /// scratch.
  template <class Function>
  void for_each_scale_run(HeadKeys keys, const Function& function) const {
    for_each_key_run(runs_, keys, [&](Place place, Index offset) {
      place.columns = {0, 1};
      for (const Index which : {0, 1}) {
        const std::optional<AnyArray>& scales = (which == 0 ? inputs_.keys : inputs_.values).scales;
        if (!scales) continue;
        with_element(scales->dtype(), [&]<class T>(T) {
          function(Matrix<const T>(scales->at<T>(place).transposed()),
                   scratch_.scales.slice({which, 1}, {offset, place.rows.size}));
        });
      }
    });
  }

  void attend(QueryRows rows, const RowMajor<const f32>& queries, const Pass& pass,
              const RunningRows& running) const {
    const RowMajor<f32> scores = scratch_.scores.slice({0, queries.rows()}, {0, pass.keys.size});
    tracer_.enter(Phase::multiply);
    tracer_.count_scores(scores.rows() * scores.columns());
    reader_.score(queries, pass, scores);

    tracer_.enter(Phase::epilogue);
    if (reader_.narrows()) {
      tile::generate<Target>(scores, [scores, scale = inputs_.scale](const auto& lanes)
                                         TILEWRIGHT_INLINE { return lanes.read(scores) * scale; });
    }
    if (inputs_.keys.scales) scale_columns(scores, pass.keys, 0);
    const bool hides = scorer_.masks() || pass.keys.size % tile::panel_width != 0 ||
                       std::ranges::any_of(rows, [&](const QueryRow& row) {
                         return intersection(row.keys, pass.keys) != pass.keys;
                       });
    if (hides) scorer_.adjust(rows, pass.keys, scores);
    tile::detail::weigh_scores<Target>(scores, running);
    if (inputs_.values.scales) scale_columns(scores, pass.keys, 1);

    tracer_.enter(Phase::multiply);
    if (hides) return mix_around_hidden(scores, pass, running);
    reader_.mix(scores, pass, running.values, tile::Update::accumulate);
  }

  /// A weight of 0 stays so, whatever its scale.
  void scale_columns(const RowMajor<f32>& matrix, Range keys, Index which) const {
    const auto scales = row_major(scratch_.scales.address(which, keys.begin - loaded_.begin),
                                  matrix.rows(), keys.size, 0);
    tile::generate<Target>(matrix, [=](const auto& lanes) TILEWRIGHT_INLINE {
      const V x = lanes.read(matrix);
      const V scaled = x * lanes.read(scales);
      return which == 0 ? scaled : if_equal(x, V::splat(0), x, scaled);
    });
  }

  /// A hidden value may be anything, and 0 × NaN would spoil a row that does not see it.
  void mix_around_hidden(const RowMajor<const f32>& weights, const Pass& pass,
                         const RunningRows& running) const {
    const RowMajor<f32> mixed = scratch_.mixed.slice_rows({0, weights.rows()});
    reader_.mix(weights, pass, mixed, tile::Update::overwrite);
    for (Index row = 0;
         row < mixed.rows() && holds_nan(mixed.slice_rows({row, mixed.rows() - row})); ++row) {
      if (!std::isnan(running.totals[row]) && holds_nan(mixed.slice_rows({row, 1})))
        mix_weighted_only(weights.address(row, 0), pass.keys, mixed.slice_rows({row, 1}));
    }
    add_to<Target>(running.values, mixed);
  }

  static bool holds_nan(const RowMajor<const f32>& matrix) {
    f32 total = 0;
    Target::enter([&total, matrix]() TILEWRIGHT_INLINE {
      V sum = V::splat(0);
      for (Index row = 0; row < matrix.rows(); ++row) {
        V own = V::splat(0);
        tile::for_each_in_row<V>(row, {0, matrix.columns()},
                                 [&](const auto& lanes)
                                     TILEWRIGHT_INLINE { own = own + lanes.read(matrix); });
        sum = sum + own;
      }
      total = sum_lanes(sum);
    });
    return std::isnan(total);
  }

  [[gnu::noinline]] void mix_weighted_only(const f32* weights, Range keys,
                                           const RowMajor<f32>& sums) const {
    std::fill_n(sums.data(), sums.columns(), 0.0F);
    for (Index i = 0; i < keys.size; ++i) {
      if (weights[i] == 0) continue;
      const Place place = runs_({{keys.begin + i, 1}, loaded_.head});
      const auto value = tile::InputRow(inputs_.values.values, place.batch, place.rows.begin)
                             .floats<Target>({0, sums.columns()}, scratch_.gathered.data());
      Target::enter(
          [&]() TILEWRIGHT_INLINE { tile::detail::add_multiple<V>(sums, weights[i], value); });
    }
  }

  const AttentionInputs& inputs_;
  const AttentionBlocking& blocking_;
  const AttentionScratch& scratch_;
  const Scorer& scorer_;
  KeyValueReader& reader_;
  KeyRuns runs_;
  tilewright::detail::Tracer tracer_;
  HeadKeys loaded_;
};

}  // namespace tilewright::block::detail
