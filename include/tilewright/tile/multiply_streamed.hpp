#pragma once

#include <bit>

#include "tilewright/tile/multiply_along_k.hpp"

// The multiply of a few rows by many small matrices that stream from memory, as the pages of
// a KV cache do. Setting up and keeping a Lookahead would take an eighth of its time.

namespace tilewright::tile::detail {

/// The atom for tiles that are one vector wide. Each broadcast is then used only once, so this lets
/// the compiler fold it into the multiply.
template <class Target>
struct FoldingAtom : arch::FloatAtom<Target> {
  using V = typename Target::Vector;

  TILEWRIGHT_INLINE static V step(const V& a, const V& b, const V& sum) {
    return multiply_add(a, b, sum);
  }
};

/// A minimal Lookahead, which prefetches one burst into L1 at each pause.
struct PacedPrefetch {
  Lines lines;
  bool more = lines.bursts() > 0;

  void pause() {
    if (more) more = lines.prefetch_burst<true>();
  }
};

/// A matrix made of separate pages, each with the layout of `first`. The pages are either side by
/// side (`across`) or stacked (`down`), so one of those two counts is 1.
template <class T>
struct PageGroup {
  RowMajor<const T> first;
  std::array<const T*, Lines::streams> starts;
  Index across;
  Index down;

  /// Views a page as panels. With `joins`, it is one panel wide, and the next page is the second.
  Panels<const T, 1, Index> as_panels(Index number, bool joins) const {
    const T* const* const own = starts.data() + number;
    return panels<1>(own[0], first.rows(), joins ? 2 * panel_width : first.columns(),
                     first.row_stride(), joins ? own[1] - own[0] : panel_width);
  }
};

/// Multiplies as many of the `columns` of page `across` as tiles of Rows × Vectors can cover, and
/// returns the remainder. The sums stay in registers over all the stacked pages.
template <class Target, Index Rows, Index Vectors, bool Ragged, class T>
TILEWRIGHT_INLINE inline Range multiply_page_columns(const RowMajor<const f32>& a,
                                                     const PageGroup<T>& b, Index across,
                                                     bool joins, Range columns,
                                                     const RowMajor<f32>& sums, Update update,
                                                     Index passes, PacedPrefetch& ahead) {
  using Atom = std::conditional_t<Vectors == 1, FoldingAtom<Target>, arch::FloatAtom<Target>>;
  using Tile = RegisterTile<Atom, Rows, Vectors, Ragged>;
  constexpr Index steps_per_burst = ceil_div(Lines::burst_bytes, Tile::width * bytes_of<T>);
  constexpr Index turn = Ragged ? 1 : std::min<Index>(steps_per_burst, 8);
  static_assert(steps_per_burst % turn == 0);
  const Index depth = b.first.rows();
  for (; columns.size >= (Ragged ? 1 : Tile::width);
       columns = columns.part(Tile::width, columns.size)) {
    const Range own = columns.part(0, Tile::width);
    for (Index row = 0; row < a.rows(); row += Rows) {
      const RowMajor<f32> out =
          sums.slice({row, Rows}, {across * b.first.columns() + own.begin, own.size});
      Tile tile;
      tile.start(out, update == Update::resume);
      for (Index down = 0; down < b.down; ++down) {
        tile.template multiply<turn>(a.slice({row, Rows}, {down * depth, depth}),
                                     b.as_panels(across + down, joins).slice_columns(own),
                                     passes * steps_per_burst, ahead);
      }
      tile.write(out, update);
    }
  }
  return columns;
}

/// sums = a × b, or sums += a × b, while `later`, which is about as large as b, is prefetched.
template <class Target, class T>
void multiply_streamed(const RowMajor<const f32>& a, const PageGroup<T>& b,
                       const RowMajor<f32>& sums, Update update, const Lines& later) {
  constexpr Index tallest = 4;
  constexpr Index lanes = Target::Vector::lanes;
  const Index passes = ceil_div(a.rows(), tallest);
  PacedPrefetch shared{later};
  for_each_group_height<tallest>(a.rows(), [&]<Index Rows>(Range rows, Int<Rows>) {
    Target::enter([=, &shared, &a, &b, &sums]() TILEWRIGHT_INLINE {
      PacedPrefetch ahead = shared;  // A local copy can stay in registers.
      // A tile of one panel would have too few sums to hide the latency of a multiply.
      constexpr Index two_panels = 2 * panel_width / lanes;
      constexpr bool widens = Rows * two_panels <= 8;
      for (Index across = 0; across < b.across; ++across) {
        const bool joins = widens && b.first.columns() == panel_width && across + 1 < b.across;
        Range rest{0, joins ? 2 * panel_width : b.first.columns()};
        const auto cover = [&]<Index Vectors, bool Ragged>() TILEWRIGHT_INLINE {
          rest = multiply_page_columns<Target, Rows, Vectors, Ragged>(
              a.slice_rows(rows), b, across, joins, rest, sums.slice_rows(rows), update, passes,
              ahead);
        };
        if constexpr (widens && two_panels > Target::tile_vectors)
          cover.template operator()<two_panels, false>();
        cover.template operator()<Target::tile_vectors, false>();
        if constexpr (widens && two_panels < Target::tile_vectors)
          cover.template operator()<two_panels, false>();
        if constexpr (Target::tile_vectors * lanes > panel_width && lanes == panel_width)
          cover.template operator()<1, false>();
        cover.template operator()<1, true>();
        if (joins) ++across;
      }
      shared = ahead;
    });
  });
  while (shared.more) shared.pause();
}

/// sums = a × bᵀ as dot products, for pages that are stacked. Otherwise as `multiply_streamed`.
template <class Target, class T>
void multiply_streamed_along_k(const RowMajor<const f32>& a, const PageGroup<T>& b,
                               const RowMajor<f32>& sums, const Lines& later) {
  using Atom = arch::FloatAtom<Target>;
  constexpr Index tallest = 4;
  const Index per_burst = ceil_div(a.rows(), tallest) * Lines::burst_bytes;
  PacedPrefetch shared{later};
  for_each_group_height<tallest>(a.rows(), [&]<Index Rows>(Range rows, Int<Rows>) {
    // A power of two, so that tiles fill a page.
    constexpr auto width = static_cast<Index>(std::bit_floor<std::size_t>(
        std::min(2 * Atom::vectors, Atom::rows * Atom::vectors / Rows)));
    Target::enter([=, &shared, &a, &b, &sums]() TILEWRIGHT_INLINE {
      PacedPrefetch ahead = shared;
      Index bytes = 0;
      const auto prefetch = [&](Index /*k*/) TILEWRIGHT_INLINE {
        for (bytes += width * Target::Vector::lanes * bytes_of<T>; bytes >= per_burst;
             bytes -= per_burst)
          ahead.pause();
      };
      const Index height = b.first.rows();
      for (Index down = 0; down < b.down; ++down) {
        const RowMajor<const T> page(b.starts.data()[down], b.first.layout());
        const auto multiply = [&](Range own) TILEWRIGHT_INLINE {
          for (Index row = rows.begin; row < rows.end(); row += Rows)
            dot_tile<Atom, Rows, width>(
                a.slice_rows({row, Rows}), page.slice_rows(own),
                sums.slice({row, Rows}, {down * height + own.begin, own.size}), Update::overwrite,
                prefetch);
        };
        Index done = 0;
        for (; done + width <= height; done += width) multiply({done, width});
        if (done < height) multiply({done, height - done});
      }
      shared = ahead;
    });
  });
  while (shared.more) shared.pause();
}

}  // namespace tilewright::tile::detail
