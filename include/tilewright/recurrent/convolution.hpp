#pragma once

#include "tilewright/recurrent/sequences.hpp"

namespace tilewright::recurrent::detail {

/// A causal convolution of each channel on its own, with its arguments once they have been checked.
/// It is the body of a tile program, whose item is some channels of one sequence.
template <Epilogue Activation>
struct Convolution {
  Sequences sequences;
  AnyArray x;  ///< [batch, tokens, channels], as `out` is.
  AnyOutput out;
  AnyArray weight;  ///< [taps, channels]. The last tap meets the newest token.
  std::optional<AnyArray> bias;

  /// Both are [sequences, earlier tokens, channels], with at least one token fewer than the taps.
  std::optional<AnyArray> state;
  AnyOutput state_out;

  Activation activation;

  static constexpr Index step = 16;  // The window and the sums stay in L1.

  Tiling tiling() const {
    return {.batches = sequences.count(), .columns = {x.columns(), 256, 64}};
  }

  /// Returns the rough cost of the call.
  double cycles() const {
    using tilewright::detail::real;
    return real(x.columns()) *
           (2 * real(sequences.batch) * real(sequences.tokens) + 20 * real(sequences.count()));
  }

  void operator()(auto& worker, const Item& item) const {
    const auto own = [&](const auto& array, Index matrix) {
      return view(array).matrix(matrix).columns(item.columns);
    };
    const Index entry = sequences.entry(item.batch);
    const Range earlier{0, state_out.rows()};
    const Tile taps = worker.load(own(weight, 0));
    const Tile first = bias ? worker.load(own(*bias, 0)) : worker.tile(1, item.columns.size, 0);
    const Tile window = worker.tile(earlier.size + step, item.columns.size);
    if (state) {
      worker.load_into(window.rows(earlier),
                       own(*state, sequences.first_state(item.batch, worker)));
    } else {
      worker.assign(window.rows(earlier), 0);
    }

    for (const Range tokens : worker.steps(sequences.tokens_of(item.batch, worker, step), step)) {
      worker.load_into(window.rows({earlier.size, tokens.size}), own(x, entry).rows(tokens));
      const Tile sums = worker.tile(tokens.size, item.columns.size);
      for (Index tap = 0; tap < taps.height(); ++tap) {
        const Tile inputs = window.rows({earlier.size + tap + 1 - taps.height(), tokens.size});
        worker.assign(sums, (tap == 0 ? first : sums) + inputs * taps.rows({tap, 1}));
      }
      worker.store(own(out, entry).rows(tokens), sums, activation);
      worker.assign(window.rows(earlier),
                    worker.evaluate(window.rows({tokens.size, earlier.size})));
    }
    worker.store(own(state_out, item.batch), window.rows(earlier));
  }
};

}  // namespace tilewright::recurrent::detail
