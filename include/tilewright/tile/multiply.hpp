#pragma once

#include "tilewright/arch/atom.hpp"
#include "tilewright/arch/cpu_profiles.hpp"
#include "tilewright/tile/lanes.hpp"
#include "tilewright/tile/lookahead.hpp"
#include "tilewright/tile/panels.hpp"

// The multiply whose vectors run along N: each step broadcasts a column of A against a row of B.

namespace tilewright::tile {

/// What a multiply does with the sums already in its output.
enum class Update : std::uint8_t {
  overwrite,   ///< Ignores them, and never reads them.
  accumulate,  ///< Adds its own sums to them at the end, which keeps a long sum's error small.
  resume,      ///< Starts from them, so that the result does not depend on how K is split.
};

namespace detail {

/// Returns the Update for the K steps after the first. `one_chain` keeps one order of summation.
constexpr Update update_for(bool one_chain) {
  return one_chain ? Update::resume : Update::accumulate;
}

/// Splits `rows` as evenly as possible into the fewest groups of at most Tallest, because a very
/// short group cannot keep the multipliers busy. Calls `function(range, Int<height>{})` once for
/// each group height, with the rows that those groups cover.
template <Index Tallest, class Function>
void for_each_group_height(Index rows, const Function& function) {
  if (rows == 0) return;
  const Index groups = ceil_div(rows, Tallest);
  const Index spare = groups * Tallest - rows;
  const Index height = spare < groups ? Tallest : ceil_div(rows, groups);
  const Index tall_rows = (rows - groups * (height - 1)) * height;
  const auto call = [&](Range range, Index size) {
    with_constant<Tallest>(size, [&](auto constant) { function(range, constant); });
  };
  call({0, tall_rows}, height);
  if (tall_rows < rows) call({tall_rows, rows - tall_rows}, height - 1);
}

/// Whether panels with this stride type are packed, as opposed to a view of a row-major matrix.
template <class Stride>
inline constexpr bool is_packed = !std::same_as<Stride, Index>;

/// Returns a register tile's width in vectors. With few rows, the tile must be wider to have enough
/// independent sums to hide the atom's latency, and enough streams to saturate memory.
template <arch::Atom Atom, class Stride>
constexpr Index vectors_for(Index rows) {
  const Index widening = rows == 1 ? 4 : 3 * rows <= Atom::rows ? 2 : 1;
  const Index panels = is_packed<Stride> ? 8 : 4;
  const Index most = std::min<Index>(8, panels * panel_width / Atom::Target::Vector::lanes);
  return std::max(Atom::vectors, std::min(widening * Atom::vectors, most));
}

/// Returns whether the remainder of the columns is covered by one masked tile, and so by one pass
/// over A. Only AVX2 and AVX-512 have the masked loads for that.
constexpr bool masks_whole_tiles(Index lanes) { return lanes >= 8; }

constexpr bool loads_whole_lines(Index lanes) { return lanes * bytes_of<f32> == cache_line_bytes; }

/// The values are the locality arguments of `__builtin_prefetch`.
enum class CacheLevel : std::uint8_t { l2 = 2, l1 = 3 };

template <CacheLevel Into>
TILEWRIGHT_INLINE inline void prefetch_beyond(const void* position, Index distance) {
  // NOLINTNEXTLINE(*-no-int-to-ptr): it may be past the array's end.
  const auto* const later = reinterpret_cast<void*>(reinterpret_cast<Index>(position) + distance);
  __builtin_prefetch(later, 0, static_cast<int>(Into));
}

/// Prefetches `distance` bytes ahead in a stream, but only if one vector load takes a whole cache
/// line. With narrower vectors, the extra instruction seldom pays off.
template <arch::Vector V, CacheLevel Into = CacheLevel::l2>
TILEWRIGHT_INLINE inline void prefetch_stream(const void* position, Index distance) {
  if constexpr (loads_whole_lines(V::lanes)) prefetch_beyond<Into>(position, distance);
}

/// Returns the steps along K in one loop iteration. Only tiles that can keep the multipliers busy
/// are worth unrolling, and a wide tile that decodes groups has no registers to spare for it.
template <arch::Atom Atom, Index Group>
constexpr Index steps_for(Index rows) {
  const bool unrolls = 2 * rows >= Atom::rows && (Group == Atom::depth || Atom::vectors <= 2);
  return unrolls ? std::max(Group, Atom::Target::tile_steps) : Group;
}

/// Rows × Vectors sums, held in registers for the whole depth. The lanes of a Ragged tile's last
/// vector may run past the last column.
template <arch::Atom Atom, Index Rows, Index Vectors, bool Ragged>
class RegisterTile {
  using V = typename Atom::Target::Vector;
  using Operand = typename Atom::Operand;
  using Left = const Operand* [Rows];

 public:
  static constexpr Index height = Rows;
  static constexpr Index width = Vectors * V::lanes;

  /// Whether this is a full-size tile. If so, a branch in `start` would make g++ spill some sums.
  static constexpr bool fills_registers = Rows == Atom::rows && Vectors == Atom::vectors;

  /// Here and in `write`, the tile's vectors begin `spacing` columns apart in `out`.
  TILEWRIGHT_INLINE void start(const RowMajor<f32>& out, bool resumes, Index spacing = V::lanes) {
    TILEWRIGHT_UNROLL
    for (Index i = 0; i < Rows * Vectors; ++i) sums_[i / Vectors][i % Vectors] = V::splat(0);
    if (resumes) [[unlikely]] {
      // Without `opaque`, these addresses would be kept for `write` in registers the loop needs.
      add({arch::detail::opaque(out.data()), out.layout()}, spacing);
    }
  }

  template <class T, Index Group, class Stride>
  TILEWRIGHT_INLINE void multiply(const RowMajor<const Operand>& strip,
                                  Panels<const T, Group, Stride> b, Lookahead& ahead) {
    constexpr Index turn =
        Vectors == Atom::vectors || (Ragged && Vectors > 1) ? steps_for<Atom, Group>(Rows) : Group;
    multiply<turn>(strip, b, ahead.interval(), ahead);
  }

  /// Multiplies Turn steps per iteration, and lets `ahead` prefetch every `interval` steps.
  template <Index Turn, class T, Index Group, class Stride>
  TILEWRIGHT_INLINE void multiply(const RowMajor<const Operand>& strip,
                                  Panels<const T, Group, Stride> b, Index interval, auto& ahead) {
    Left a;
    TILEWRIGHT_UNROLL
    for (Index row = 0; row < Rows; ++row) a[row] = strip.address(row, 0);

    const Index depth = round_up(b.rows(), Group);
    for (Index left = round_down(depth, Turn); left > 0; left -= interval) {
      ahead.pause();
      multiply_steps<Turn>(a, b, std::min(left, interval));
    }
    if constexpr (Turn > Group) {
      if (depth % Turn != 0) multiply_steps<Group>(a, b, depth % Turn);
    }
  }

  /// Prefetches the output while its sums are being computed.
  TILEWRIGHT_INLINE static void prefetch(const RowMajor<f32>& out) {
    TILEWRIGHT_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      TILEWRIGHT_UNROLL
      for (Index last = width - 1; last >= 0; last -= panel_width) {
        __builtin_prefetch(out.address(row, last));
      }
    }
  }

  TILEWRIGHT_INLINE void write(const RowMajor<f32>& out, Update update, Index spacing = V::lanes) {
    if (update == Update::accumulate) add(out, spacing);
    TILEWRIGHT_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      TILEWRIGHT_UNROLL
      for (Index v = 0; v < Vectors; ++v)
        lanes(row, v, out.columns(), spacing).write(sums_[row][v], out);
    }
  }

 private:
  TILEWRIGHT_INLINE void add(const RowMajor<f32>& out, Index spacing) {
    TILEWRIGHT_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      TILEWRIGHT_UNROLL
      for (Index v = 0; v < Vectors; ++v) {
        sums_[row][v] = sums_[row][v] + lanes(row, v, out.columns(), spacing).read(out);
      }
    }
  }

  static auto lanes(Index row, Index vector, Index columns, Index spacing) {
    if constexpr (Ragged) {
      return Lanes<V, Index>{row, vector * spacing,
                             vector + 1 < Vectors ? V::lanes : columns - vector * spacing};
    } else {
      return Lanes<V, Int<V::lanes>>{row, vector * spacing, {}};
    }
  }

  /// Multiplies `steps` columns of a by as many rows of b, Turn at a time, and advances both.
  template <Index Turn, class T, Index Group, class Stride>
  TILEWRIGHT_INLINE void multiply_steps(Left& a, Panels<const T, Group, Stride>& b, Index steps) {
    const auto* const end = a[0] + steps;
#pragma GCC unroll 1
    do {
      TILEWRIGHT_UNROLL
      for (Index k = 0; k < Turn; k += Group) {
        multiply_group(a, k, b);
        const T* next = b.address(Group, 0);
        const bool changes = !is_packed<Stride> || k + Group == Turn;
        b = {changes && Turn > 1 ? arch::detail::opaque(next) : next, b.layout()};
      }
      TILEWRIGHT_UNROLL
      for (const Operand*& row : a) row = Turn > 1 ? arch::detail::opaque(row + Turn) : row + Turn;
    } while (a[0] != end);
  }

  /// Prefetches packed weights. With few rows, the multiply is bound by reading them.
  template <class T, Index Group, class Stride>
  TILEWRIGHT_INLINE static void prefetch_panels(const Panels<const T, Group, Stride>& b) {
    if constexpr (Rows == 2 && std::same_as<T, bf16> && Group == 2 &&
                  arch::kernel_profile(V::lanes).prefetches_bf16_for_two_rows) {
      TILEWRIGHT_UNROLL
      for (Index column = 0; column < width; column += panel_width)
        prefetch_beyond<CacheLevel::l1>(b.address(0, column), 512);
    } else if constexpr (Rows <= 4 && (Rows > 2 || sizeof(T) < sizeof(f32))) {
      // For one or two rows of f32, the hardware prefetcher is enough.
      TILEWRIGHT_UNROLL
      for (Index v = 0; v < Vectors; ++v) prefetch_stream<V>(b.address(0, v * V::lanes), 1024);
    }
  }

  /// Multiplies the first Group rows of b by the columns of a from `first` on.
  template <class T, Index Group, class Stride>
  TILEWRIGHT_INLINE void multiply_group(const Left& a, Index first,
                                        const Panels<const T, Group, Stride>& b) {
    if constexpr (is_packed<Stride>) prefetch_panels(b);
    TILEWRIGHT_UNROLL
    for (Index k = 0; k < Group; k += Atom::depth) {
      V right[Vectors];
      if constexpr (Vectors % 2 == 0 && Group == 1 && !Ragged &&
                    requires { V::load_two(b.data(), right); }) {
        TILEWRIGHT_UNROLL
        for (Index v = 0; v < Vectors; v += 2) V::load_two(b.address(0, v * V::lanes), right + v);
      } else {
        TILEWRIGHT_UNROLL
        for (Index v = 0; v < Vectors; ++v) right[v] = operand(b, k, v);
      }
      TILEWRIGHT_UNROLL
      for (Index row = 0; row < Rows; ++row) {
        const V left = Atom::broadcast(a[row] + first + k);
        TILEWRIGHT_UNROLL
        for (Index v = 0; v < Vectors; ++v)
          sums_[row][v] = Atom::step(left, right[v], sums_[row][v]);
      }
    }
  }

  template <class T, Index Group, class Stride>
  TILEWRIGHT_INLINE static V operand(const Panels<const T, Group, Stride>& b, Index k,
                                     Index vector) {
    const T* group = b.address(0, vector * V::lanes);
    if constexpr (Atom::depth > 1) {
      return Codec<T, Group>::template raw<V>(group);
    } else if constexpr (Ragged && !is_packed<Stride>) {
      if (vector + 1 < Vectors) return Codec<T, Group>::template decode<V>(group, k);
      // B may be the caller's own matrix, which has no padding to read.
      return arch::load_first<V>(group, b.columns() - vector * V::lanes);
    } else {
      return Codec<T, Group>::template decode<V>(group, k);
    }
  }

  V sums_[Rows][Vectors];
};

/// Returns whether each tile of rows should sweep all of B's columns, so that the hardware
/// prefetches along B's rows. That is better when those rows all map to one set of L1, and so would
/// be evicted before a second tile could reuse them. It gains 14% in f32, and loses 7% in bf16.
template <arch::Vector V, class T, Index Group, class Stride>
bool runs_along_rows(const Panels<const T, Group, Stride>& b) {
  if constexpr (is_packed<Stride> || loads_whole_lines(V::lanes)) {
    return false;
  } else {
    const Index stride_bytes = b.row_mode().outer.stride * bytes_of<T>;
    return stride_bytes != 0 && stride_bytes % 4096 == 0;
  }
}

/// Multiplies the first `covered` of `columns`, passing all rows over each tile's width in turn.
template <class Target, class Tile, class Left, class Right>
void multiply_with(const Left& a, const Right& b, const RowMajor<f32>& sums, Update update,
                   Lookahead& ahead, Range columns, Index covered) {
  if (covered == 0) return;
  const auto sweep = [&](auto resumes) {
    Target::enter([=, &ahead]() TILEWRIGHT_INLINE {
      for (Index offset = 0; offset < covered; offset += Tile::width) {
        const Range part = columns.part(offset, Tile::width);
        for (Index row = 0; row < a.rows(); row += Tile::height) {
          const RowMajor<f32> out = sums.slice({row, Tile::height}, part);
          Tile::prefetch(out);
          Tile tile;
          tile.start(out, resumes);
          tile.multiply(a.slice_rows({row, Tile::height}), b.slice_columns(part), ahead);
          tile.write(out, update);
        }
      }
    });
  };
  if constexpr (Tile::fills_registers) {
    update == Update::resume ? sweep(std::true_type{}) : sweep(std::false_type{});
  } else {
    sweep(update == Update::resume);
  }
}

}  // namespace detail

/// The columns that one register tile of Atom covers.
template <arch::Atom Atom>
inline constexpr Index tile_width = Atom::vectors* Atom::Target::Vector::lanes;

/// sums = a × b, or sums += a × b.
///
/// If b's rows do not fill its last group, both a and b must be zero-padded to a whole group. A
/// packed b is read to the end of its last vector, as `pack` writes it.
template <arch::Atom Atom, class T, Index Group, class Stride>
void multiply(const RowMajor<const typename Atom::Operand>& a,
              const Panels<const T, Group, Stride>& b, const RowMajor<f32>& sums, Update update,
              Lookahead& ahead) {
  static_assert(
      Atom::depth == 1 || (Atom::depth == Group && std::same_as<T, typename Atom::Operand>),
      "Only the f32 atom decodes panels; any other needs them in its own type and group.");
  using Target = typename Atom::Target;
  ahead.spread_over(ceil_div(a.rows(), Atom::rows) *
                        ceil_div(b.columns(), detail::vectors_for<Atom, Stride>(a.rows()) *
                                                  Target::Vector::lanes),
                    b.rows(), detail::steps_for<Atom, Group>(a.rows()));

  detail::for_each_group_height<Atom::rows>(a.rows(), [&]<Index Rows>(Range rows, Int<Rows>) {
    const auto cover = [&]<Index Vectors, bool Ragged>(Range columns) {
      using Tile = detail::RegisterTile<Atom, Rows, Vectors, Ragged>;
      const Index covered = Ragged ? columns.size : round_down(columns.size, Tile::width);
      const Index band = detail::runs_along_rows<typename Target::Vector>(b) ? Rows : rows.size;
      for (Index offset = 0; offset < rows.size; offset += band) {
        const Range own = rows.part(offset, band);
        detail::multiply_with<Target, Tile>(a.slice_rows(own), b, sums.slice_rows(own), update,
                                            ahead, columns, covered);
      }
      return columns.part(covered, columns.size);
    };
    constexpr Index vectors = detail::vectors_for<Atom, Stride>(Rows);
    Range rest = cover.template operator()<vectors, false>({0, b.columns()});
    if constexpr (Rows == Atom::rows && detail::masks_whole_tiles(Target::Vector::lanes)) {
      const Index needed = ceil_div(rest.size, Target::Vector::lanes);
      with_constant<vectors>(needed, [&]<Index Vectors>(Int<Vectors>) {
        cover.template operator()<Vectors, true>(rest);
      });
    } else {
      if constexpr (vectors >= 4) rest = cover.template operator()<vectors / 2, false>(rest);
      cover.template operator()<1, true>(rest);
    }
  });
}

}  // namespace tilewright::tile
