#pragma once

#include "tilewright/recurrent/sequences.hpp"
#include "tilewright/recurrent/step.hpp"

// Linear attention with a decaying state S of [key size, value size] for each head:
//
//   S = e^g S
//   S += strength × k (v - Sᵀ k)ᵀ
//   out = scale × Sᵀ q + skip × v
//
// That is the gated delta rule. Without the term Sᵀ k, it is Mamba-2's state space duality.

namespace tilewright::recurrent::detail {

/// One call's arguments, once they have been checked.
struct Scan {
  Sequences sequences;

  /// Each is [batch, heads, tokens, size]. A head of q and k serves consecutive heads of v.
  AnyArray q, k, v;
  AnyOutput out;
  AnyArray gate, strength;  ///< Their size is 1.

  std::optional<AnyArray> rate{};  ///< [heads, 1]. If it is given, g = rate × gate.
  std::optional<AnyArray> skip{};  ///< [heads, 1] or [heads, value size].

  /// Both are [sequences, heads, key size, value size]. Without the first, a state begins as zeros.
  std::optional<AnyArray> state{};
  AnyOutput state_out{};

  f32 scale = 1;
  bool corrects = false;    ///< Whether it is the delta rule.
  bool normalizes = false;  ///< Whether q and k are first scaled to a length of 1.

  /// Longer chunks cost more within themselves, and shorter ones pass over the state more often.
  static constexpr Index chunk = 32;

  Index heads() const { return v.layout().extent(2); }
  Index key_heads() const { return k.layout().extent(2); }
  Index group() const { return heads() / std::max<Index>(key_heads(), 1); }

  /// Whether a Step can work on the states where they lie.
  bool can_step() const {
    if (!state || state->dtype() != DType::f32 || state_out.dtype() != DType::f32) return false;
    const auto is_contiguous = [&](int axis) {
      return state->layout().stride(axis) == 1 && state_out.layout().stride(axis) == 1;
    };
    return is_contiguous(0) || is_contiguous(1);
  }

  /// An item's batch is a sequence, and its row is a key head. Its columns are among those of all
  /// the values that this head serves, for each column of a state follows the recurrence on its
  /// own.
  Tiling tiling() const {
    constexpr Index state_elements = 32 << 10;  // They stay in L2.
    const Index size = std::max<Index>(v.columns(), 1);
    const Index most = std::max<Index>(state_elements / std::max<Index>(k.columns() * size, 1), 1);
    // A step sums in bands of columns, so a cut within one would change the bits.
    const Index least = size % tile::panel_width == 0 ? 64 : 0;
    return {.batches = sequences.count(),
            .rows = {key_heads(), 1},
            .columns = {group() * v.columns(),
                        tilewright::detail::even_piece(group(), most, 1) * size, least}};
  }

  /// Returns the rough cost of the call.
  double cycles() const {
    using tilewright::detail::real;
    const double tokens = real(sequences.batch) * real(sequences.tokens);
    return real(heads() * k.columns() * v.columns()) * (tokens / 8 + real(sequences.count()) / 2);
  }
};

/// Returns e^g. A gate is normally at most 0. One that grows a state beyond the floats gives
/// infinity, where `softmax_weight` alone would give a wrong finite number.
template <epilogue::Tree G>
auto decay_of(const G& g) {
  return map(g, []<class V>(const V& own) TILEWRIGHT_INLINE {
    return if_less(V::splat(88), own, V::splat(tile::detail::infinity),
                   tile::detail::softmax_weight(own));
  });
}

/// The body of the scan's tile program, for one item.
template <class Worker>
class ScanBlock {
 public:
  /// Everything is borrowed.
  ScanBlock(const Scan& call, Worker& worker, const Item& item)
      : call_(call),
        worker_(worker),
        item_(item),
        entry_(call.sequences.entry(item.batch)),
        first_state_(call.sequences.first_state(item.batch, worker)) {}

  void run() {
    // Up to this many tokens, steps cost less than loading and storing the state.
    constexpr Index most_steps = 4;
    const Range tokens = call_.sequences.tokens_of(item_.batch, worker_, Scan::chunk);
    const bool steps = call_.can_step() && tokens.size > 0 && tokens.size <= most_steps;
    if (steps) {
      for (const Range token : worker_.steps(tokens, 1)) {
        token.begin == tokens.begin ? step(token, *call_.state, first_state_)
                                    : step(token, call_.state_out, item_.batch);
      }
    }
    // Other sequences may need the tiles of either way.
    if (!steps || (worker_.is_sizing() && call_.sequences.cu_seqlens)) run_chunks(tokens);
  }

 private:
  /// The part of one head of values that is among the item's columns.
  struct Head {
    Index number;
    Range columns;  ///< Among the head's own.
    Range place;    ///< Among the item's.
  };

  void for_each_head(const auto& function) {
    const Index size = call_.v.columns();
    const Index first = item_.columns.begin / size;
    for (const Range own : worker_.steps({first, ceil_div(item_.columns.end(), size) - first}, 1)) {
      const Range columns = intersection(item_.columns, {own.begin * size, size});
      function(Head{item_.rows.begin * call_.group() + own.begin,
                    {columns.begin - own.begin * size, columns.size},
                    {columns.begin - item_.columns.begin, columns.size}});
    }
  }

  /// Views some rows of one matrix of an array that is [batch, heads, rows, columns].
  template <class T>
  static View<T> rows_of(const Array<T>& array, Index entry, Index head, Range rows) {
    ArrayLayout layout;
    layout.set(0, array.columns(), array.layout().stride(0));
    layout.set(1, rows.size, array.layout().stride(1));
    return View<T>(array.from({head, entry}, rows.begin, layout));
  }

  Tile load(const AnyArray& array, const Head& head, Range tokens) {
    return worker_.load(rows_of(array, entry_, head.number, tokens));
  }

  template <class T>
  View<T> values_in(const Array<T>& array, const Head& head, Range tokens) const {
    return rows_of(array, entry_, head.number, tokens).columns(head.columns);
  }

  View<const void> keys_in(const AnyArray& array, Range tokens) const {
    return rows_of(array, entry_, item_.rows.begin, tokens);
  }

  Tile load_values(const Head& head, Range tokens) {
    return worker_.load(values_in(call_.v, head, tokens));
  }

  /// Returns the tokens' queries, and below them their keys.
  Tile load_queries_and_keys(Range tokens) {
    const Tile both = worker_.tile(2 * tokens.size, call_.k.columns());
    worker_.load_into(both.rows({0, tokens.size}), keys_in(call_.q, tokens));
    worker_.load_into(both.rows({tokens.size, tokens.size}), keys_in(call_.k, tokens));
    if (call_.normalizes) {
      const Tile squares = worker_.row_sum(both * both);
      worker_.assign(squares, 1 / sqrt(squares + 1e-6F));
      worker_.assign(both, both * squares);
    }
    return both;
  }

  /// Returns each token's g, as one column.
  Tile load_gates(const Head& head, Range tokens) {
    const Tile g = load(call_.gate, head, tokens);
    if (call_.rate) worker_.assign(g, g * worker_.load(view(*call_.rate).rows({head.number, 1})));
    return g;
  }

  /// Stores `read`, which is Sᵀ q and is overwritten.
  void store_output(const Head& head, Range tokens, const Tile& read) {
    if (call_.scale != 1) worker_.assign(read, read * call_.scale);
    if (call_.skip) {
      const auto skip = view(*call_.skip).rows({head.number, 1});
      const Tile factors = worker_.load(skip.width() > 1 ? skip.columns(head.columns) : skip);
      worker_.assign(read, read + factors * load_values(head, tokens));
    }
    worker_.store(values_in(call_.out, head, tokens), read);
  }

  template <class T>
  static View<T> state_in(const Array<T>& states, Index number, const Head& head) {
    return rows_of(states, number, head.number, {0, states.rows()}).columns(head.columns);
  }

  void step(Range token, const AnyArray& states, Index number) {
    const Tile both = load_queries_and_keys(token);
    for_each_head([&](const Head& head) {
      const Tile read = worker_.tile(1, head.columns.size);
      worker_.call(
          [corrects = call_.corrects]<class Target>(
              Target, const RowMajor<f32>& out, const RowMajor<f32>& vectors,
              const RowMajor<f32>& value, const RowMajor<f32>& decay, const RowMajor<f32>& strength,
              const Matrix<const f32>& before, const Matrix<f32>& after) {
            Step{vectors.slice_rows({0, 1}),
                 vectors.slice_rows({1, 1}),
                 value,
                 out,
                 decay(0, 0),
                 strength(0, 0),
                 corrects}
                .run<Target>(before, after);
          },
          read, both, load_values(head, token), worker_.evaluate(decay_of(load_gates(head, token))),
          load(call_.strength, head, token), state_in(states.as<f32>(), number, head),
          state_in(call_.state_out.as<f32>(), item_.batch, head));
      store_output(head, token, read);
    });
  }

  void run_chunks(Range tokens) {
    const Tile state = worker_.tile(call_.k.columns(), item_.columns.size);
    for_each_head([&](const Head& head) {
      const Tile own = state.columns(head.place);
      call_.state ? worker_.load_into(own, state_in(*call_.state, first_state_, head))
                  : worker_.assign(own, 0);
    });
    for (const Range chunk : worker_.steps(tokens, Scan::chunk))
      run_chunk(chunk, intersection(tokens, {chunk.end(), Scan::chunk}), state);
    for_each_head([&](const Head& head) {
      worker_.store(state_in(call_.state_out, item_.batch, head), state.columns(head.place));
    });
  }

  /// Takes several tokens at once, so that nearly all the work is products, which the heads share.
  void run_chunk(Range tokens, Range next, const Tile& state) {
    const Range of_queries{0, tokens.size};
    const Range of_keys{tokens.size, tokens.size};
    const Tile both = load_queries_and_keys(tokens);
    const Tile readers = call_.corrects ? both : both.rows(of_queries);
    const Tile keys = worker_.transpose(both.rows(of_keys));
    const Tile dots = worker_.matmul(readers, keys);
    for_each_head([&](const Head& head) {
      worker_.prefetch(values_in(call_.v, head, tokens));
      worker_.prefetch(values_in(call_.out, head, tokens));
    });
    const Tile reads = worker_.matmul(readers, state);
    const Tile lasting = worker_.tile(tokens.size, state.width());
    const Range last{tokens.size - 1, 1};

    for_each_head([&](const Head& head) {
      // The decay from the chunk's start to each token, and from one token to a later one. The
      // latter is summed on its own, as a difference of two long sums would lose small gates after
      // a large one.
      const Tile g = load_gates(head, tokens);
      const Tile since_start = worker_.evaluate(decay_of(worker_.column_cumsum(g)));
      const Tile square = worker_.tile(tokens.size, tokens.size);
      worker_.assign(square, lower_triangle(g, -1));
      const Tile between = worker_.column_cumsum(square);
      worker_.assign(between, decay_of(between));

      const Tile strength = load(call_.strength, head, tokens);
      const Tile written = load_values(head, tokens);
      if (call_.corrects) {
        // What a token writes depends on what the earlier ones wrote, which is a triangular system.
        const Tile known = reads.rows(of_keys).columns(head.place);
        worker_.assign(written, (written - known * since_start) * strength);
        worker_.assign(square, dots.rows(of_keys) * between * strength);
        worker_.solve_lower(square, written, Diagonal::unit);
      } else {
        worker_.assign(written, written * strength);
      }

      // A query reads the state from before the chunk, and what the chunk has written up to it.
      const Tile read = reads.rows(of_queries).columns(head.place);
      worker_.assign(read, read * since_start);
      worker_.assign(square, lower_triangle(dots.rows(of_queries) * between));
      worker_.matmul_add(read, square, written);
      store_output(head, tokens, read);

      const Tile own = state.columns(head.place);
      worker_.assign(own, own * since_start.rows(last));
      worker_.assign(lasting.columns(head.place), written * worker_.transpose(between.rows(last)));
    });
    if (next.size > 0) {
      worker_.prefetch(keys_in(call_.q, next));
      worker_.prefetch(keys_in(call_.k, next));
    }
    worker_.matmul_add(state, keys, lasting);
  }

  const Scan& call_;
  Worker& worker_;
  const Item& item_;
  Index entry_;
  Index first_state_;
};

}  // namespace tilewright::recurrent::detail
