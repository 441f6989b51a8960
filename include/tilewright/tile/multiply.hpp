#pragma once

#include "tilewright/arch/atom.hpp"
#include "tilewright/tile/lanes.hpp"
#include "tilewright/tile/lookahead.hpp"
#include "tilewright/tile/panels.hpp"

// The multiply whose vectors run along N: each step broadcasts a column of A against a row of B.

namespace tilewright::tile {

/// What a multiply does with the sums that are there. `overwrite` never reads them.
enum class Update : std::uint8_t { overwrite, accumulate };

namespace detail {

/// Calls `function(first_row, Int<height>{})` for groups of at most Tallest rows. The last two
/// groups are made even, as a very short one could not keep the multipliers busy.
template <Index Tallest, class Function>
void for_each_row_group(Index rows, const Function& function) {
  for (Index row = 0; row < rows;) {
    const Index left = rows - row;
    const Index height = left <= Tallest ? left : std::min(Tallest, ceil_div(left, 2));
    with_constant<Tallest>(height, [&](auto constant) { function(row, constant); });
    row += height;
  }
}

/// Rows × Vectors sums, held in registers for the whole depth. A Ragged tile has one vector, whose
/// lanes may run past the last column.
template <arch::Atom Atom, Index Rows, Index Vectors, bool Ragged>
class RegisterTile {
  using V = typename Atom::Target::Vector;
  using Left = RowMajor<const typename Atom::Operand>;

 public:
  static constexpr Index width = Vectors * V::lanes;

  template <class T, Index Group>
  TILEWRIGHT_INLINE void multiply(Left a, Panels<const T, Group> b, Lookahead& ahead) {
    TILEWRIGHT_UNROLL
    for (Index i = 0; i < Rows * Vectors; ++i) sums_[i / Vectors][i % Vectors] = V::splat(0);

    // Not unrolled: g++ then reorders the steps and runs out of registers.
    constexpr Index steps_between_prefetches = 8;
    for (Index left = b.rows(); left > 0; left -= steps_between_prefetches * Group) {
      const Index depth = std::min(left, steps_between_prefetches * Group);
      ahead.advance(depth * Vectors);
#pragma GCC unroll 1
      for (Index k = 0; k < depth; k += Group) {
        multiply_group(a, b);
        a = a.slice_columns({Group, 0});
        b = b.slice_rows({Group, 0});
      }
    }
  }

  TILEWRIGHT_INLINE void write(const RowMajor<f32>& out, Update update) {
    if (update == Update::accumulate) {
      TILEWRIGHT_UNROLL
      for (Index row = 0; row < Rows; ++row) {
        TILEWRIGHT_UNROLL
        for (Index v = 0; v < Vectors; ++v) {
          sums_[row][v] = sums_[row][v] + lanes(row, v, out.columns()).read(out);
        }
      }
    }
    TILEWRIGHT_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      TILEWRIGHT_UNROLL
      for (Index v = 0; v < Vectors; ++v) lanes(row, v, out.columns()).write(sums_[row][v], out);
    }
  }

 private:
  static auto lanes(Index row, Index vector, Index columns) {
    if constexpr (Ragged) {
      return Lanes<V, Index>{row, 0, columns};
    } else {
      return Lanes<V, Int<V::lanes>>{row, vector * V::lanes, {}};
    }
  }

  /// The first group of B's rows.
  template <class T, Index Group>
  TILEWRIGHT_INLINE void multiply_group(const Left& a, const Panels<const T, Group>& b) {
    TILEWRIGHT_UNROLL
    for (Index k = 0; k < Group; k += Atom::depth) {
      V right[Vectors];
      TILEWRIGHT_UNROLL
      for (Index v = 0; v < Vectors; ++v) right[v] = operand(b, k, v);
      TILEWRIGHT_UNROLL
      for (Index row = 0; row < Rows; ++row) {
        const V left = Atom::broadcast(a.address(row, k));
        TILEWRIGHT_UNROLL
        for (Index v = 0; v < Vectors; ++v)
          sums_[row][v] = Atom::step(left, right[v], sums_[row][v]);
      }
    }
  }

  template <class T, Index Group>
  TILEWRIGHT_INLINE static V operand(const Panels<const T, Group>& b, Index k, Index vector) {
    const T* group = b.address(0, vector * V::lanes);
    if constexpr (Atom::depth > 1) {
      return Codec<T, Group>::template raw<V>(group);
    } else if constexpr (Ragged && Group == 1) {
      return arch::load_first<V>(group, b.columns());  // It may be the caller's, and unpadded.
    } else {
      return Codec<T, Group>::template decode<V>(group, k);
    }
  }

  V sums_[Rows][Vectors];
};

/// Covers as much of `columns` as Tile can, and returns the rest.
template <class Target, class Tile, class Left, class Right>
Range multiply_with(const Left& a, const Right& b, const RowMajor<f32>& sums, Update update,
                    Lookahead& ahead, Range columns, Index covered) {
  if (covered == 0) return columns;
  Target::enter([=, &ahead]() TILEWRIGHT_INLINE {
    for (Index offset = 0; offset < covered; offset += Tile::width) {
      const Range part = columns.part(offset, Tile::width);
      Tile tile;
      tile.multiply(a, b.slice_columns(part), ahead);
      tile.write(sums.slice_columns(part), update);
    }
  });
  return columns.part(covered, columns.size);
}

}  // namespace detail

/// The columns that one register tile of Atom covers.
template <arch::Atom Atom>
inline constexpr Index tile_width = Atom::vectors* Atom::Target::Vector::lanes;

/// sums = a × b, or sums += a × b.
///
/// If b's rows do not fill its last group, a and b must both be padded to it with zeros.
template <arch::Atom Atom, class T, Index Group>
void multiply(const RowMajor<const typename Atom::Operand>& a, const Panels<const T, Group>& b,
              const RowMajor<f32>& sums, Update update, Lookahead& ahead) {
  static_assert(
      Atom::depth == 1 || (Atom::depth == Group && std::same_as<T, typename Atom::Operand>),
      "Only the f32 atom decodes panels; any other needs them in its own type and group.");
  using Target = typename Atom::Target;
  ahead.spread_over(ceil_div(a.rows(), Atom::rows) * ceil_div(b.columns(), Target::Vector::lanes) *
                    b.rows());

  detail::for_each_row_group<Atom::rows>(a.rows(), [&]<Index Rows>(Index row, Int<Rows>) {
    const auto cover = [&]<Index Vectors, bool Ragged>(Range columns) {
      using Tile = detail::RegisterTile<Atom, Rows, Vectors, Ragged>;
      return detail::multiply_with<Target, Tile>(
          a.slice_rows({row, Rows}), b, sums.slice_rows({row, Rows}), update, ahead, columns,
          Ragged ? columns.size : round_down(columns.size, Tile::width));
    };
    // With few rows, only a wider tile has enough independent sums to hide the atom's latency.
    constexpr bool widen = 3 * Rows <= Atom::rows && tile_width<Atom> < 64;
    constexpr Index vectors = widen ? 2 * Atom::vectors : Atom::vectors;
    Range rest = cover.template operator()<vectors, false>({0, b.columns()});
    if constexpr (vectors >= 4) rest = cover.template operator()<vectors / 2, false>(rest);
    cover.template operator()<1, true>(rest);
  });
}

}  // namespace tilewright::tile
